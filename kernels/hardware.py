"""Lists the hardware's sizes that both the plan and the configs' checks need. It doesn't import Triton."""

MMA_ROWS = 16  # one tensor-core instruction multiplies this many weight rows or keys...
MMA_COLUMNS = 8  # ...by this many batch rows or query heads
GROUP_WORDS = 4  # words are polled 16 bytes at a time
PAGE_WORDS = 1024  # memory is near one chiplet or another in pages of this many 32-bit words
