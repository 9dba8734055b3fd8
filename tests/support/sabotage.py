"""Replacements for `interpreter_entry` that delay a CTA or a lane, remove the kernel's waits, or make tags wrap sooner.

Each CTA's process imports this module. It doesn't import torch, so those processes start quickly.
"""

import random
import sys
import time

import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.common.sync.words import next_tag
from kogtune.kernels.portable.build import interpreter_entry
from kogtune.kernels.portable.exchange import PortableExchange

SLOW_CTA = SLOW_LANE = 1
FEW_TAGS = 1, 2, 3, 252, 253, 254


def delayed(function):
    delays = random.Random(0)

    def call(*arguments):
        time.sleep(delays.uniform(0.02, 0.06))
        return function(*arguments)

    return call


def one_slow_cta():
    """Make one CTA late to write, so the others must wait for it, and late to read, so they must not overwrite."""
    publish, start_read = vendor.publish, PortableExchange.start_read

    def run(build, arguments, cta):
        if cta == SLOW_CTA:
            vendor.publish, PortableExchange.start_read = delayed(publish), delayed(start_read)
        build.interpret(arguments, cta)

    return run


def one_slow_cta_and_no_wait():
    PortableExchange.finish_read = lambda self, addresses, words, tag, tag_mask: words
    PortableExchange.end_phase = lambda self: None
    return one_slow_cta()


def one_slow_lane():
    publish, receive_words = vendor.publish, PortableExchange.receive_words

    def run(build, arguments, cta):
        *_, first_lane, _link_ns = arguments[-1]
        if first_lane == SLOW_LANE:
            vendor.publish, PortableExchange.receive_words = delayed(publish), delayed(receive_words)
        build.interpret(arguments, cta)

    return run


def one_slow_lane_and_no_wait():
    def poll_once(self, addresses, tag, mask, tag_mask, outside):
        return vendor.poll(self.machine, addresses, mask, tag)

    PortableExchange.receive_words = poll_once
    return one_slow_lane()


def few_tags():
    """Skip the tags from 4 to 251, so that the real wrap from 254 to 1 comes within a few steps."""
    for name, module in sys.modules.items():
        if name.startswith("kogtune.kernels.") and hasattr(module, "next_tag"):
            module.next_tag = lambda tag: next_tag(tl.where(tag == 3, 251, tag))
    return interpreter_entry()
