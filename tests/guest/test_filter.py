"""The assembled seccomp filter, run on each system call's number without making the call."""

import errno
import os
import struct

from sandbox.guest.linux import seccomp, syscalls


def verdict(program, number):
    data = struct.pack("II", number, syscalls.ARCHITECTURES[os.uname().machine]) + bytes(56)
    at = word = 0
    while True:
        opcode, if_true, if_false, value = struct.unpack_from("HBBI", program, at * 8)
        at += 1
        if opcode == 0x06:
            return value
        if opcode == 0x20:
            (word,) = struct.unpack_from("I", data, value)
        elif opcode == 0x54:
            word &= value
        else:
            at += if_true if {0x15: word == value, 0x35: word >= value}[opcode] else if_false


def test_just_the_tables_calls_are_known():
    program = seccomp.build((), frozenset())
    tried = [*range(600), 0x40000000, 0x40000001, 0xFFFFFFFF]
    known = {number for number in tried if verdict(program, number) != 0x50000 | errno.ENOSYS}
    assert known == set(syscalls.numbers().values())
