"""Runs a Python file that may connect only to one port on loopback: `python confined.py PORT FILE`.

The clients' telemetry is turned off in `recipes.py`. This stops whatever a new version of one adds.
"""

import os
import runpy
import sys

LOOPBACK = "127.0.0.1"


def confine(port):
    def check(event, arguments):
        if event in ("socket.connect", "socket.sendto"):
            is_allowed = arguments[1] == (LOOPBACK, port)
        elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
            is_allowed = arguments[0] in (LOOPBACK, LOOPBACK.encode())
        else:
            return
        if not is_allowed:
            print(f"Refused {event}{arguments}", file=sys.stderr, flush=True)
            os._exit(1)  # a client would catch an exception, and carry on

    sys.addaudithook(check)


if __name__ == "__main__":
    confine(int(sys.argv[1]))
    runpy.run_path(sys.argv[2], run_name="__main__")
