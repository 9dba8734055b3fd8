/* A stand-in for ROCm's libamd_smi.so: two cards, of which the second is at 0001:c1:00.0.
   Handles need all 64 bits, and processors are listed by socket, as amdsmi.h has it. */
#include <stdint.h>
#include <string.h>

#define SOCKET 0x5a5a00000001ull
#define OTHER_CARD 0x7f7f00000001ull
#define OUR_CARD 0x7f7f00000002ull

enum { SUCCESS, INVALID };

int amdsmi_init(uint64_t flags) { return SUCCESS; }

int amdsmi_shut_down(void) { return SUCCESS; }

int amdsmi_get_socket_handles(uint32_t *count, uint64_t *sockets) {
    *count = 1;
    if (sockets) sockets[0] = SOCKET;
    return SUCCESS;
}

int amdsmi_get_processor_handles(uint64_t socket, uint32_t *count, uint64_t *cards) {
    if (socket != SOCKET) return INVALID;
    *count = 2;
    if (cards) cards[0] = OTHER_CARD, cards[1] = OUR_CARD;
    return SUCCESS;
}

int amdsmi_get_gpu_device_bdf(uint64_t card, uint64_t *address) {
    *address = card == OUR_CARD ? 0x1c100 : 0x0500;
    return SUCCESS;
}

int amdsmi_get_gpu_driver_info(uint64_t card, char *version) {
    strcpy(version, card == OUR_CARD ? "6.14.14" : "another card's");
    return SUCCESS;
}

int amdsmi_get_gpu_compute_partition(uint64_t card, char *mode, uint32_t size) {
    strncpy(mode, card == OUR_CARD ? "SPX" : "CPX", size);
    return SUCCESS;
}

int amdsmi_get_temp_metric(uint64_t card, int sensor, int metric, int64_t *celsius) {
    *celsius = card == OUR_CARD ? 61 : 99;
    return SUCCESS;
}
