"""Fingerprints of blocks, by which a save finds those that the host has from the last one.

Every byte is read, as the kernel cannot say which pages were written: many are built without soft-dirty bits,
and a page that is still shared with a fork may be shared with one that was made after the write.

A fingerprint is the block's GMAC under a random key, which takes about as long as reading the block. For any
two different blocks, the chance that they have the same one is below 2 ** -109.
"""

import ctypes
import functools
from typing import Any

from ...unpatched import without_workspace
from .memory import address_of

_GET_TAG = 0x10  # EVP_CTRL_GCM_GET_TAG
_TAG_BYTES = 16


def fingerprint(block: memoryview, key: bytes) -> str:
    if not (openssl := library()):
        with without_workspace():
            from hashlib import sha256
        return sha256(block).hexdigest()
    context = ctypes.c_void_p(openssl.EVP_CIPHER_CTX_new())
    tag = ctypes.create_string_buffer(_TAG_BYTES)
    written = ctypes.byref(ctypes.c_int())
    cipher = ctypes.c_void_p(openssl.EVP_aes_128_gcm())
    start = ctypes.c_void_p(address_of(block))
    try:
        # With no place for output, the block is only authenticated.
        if not (
            context
            and openssl.EVP_EncryptInit_ex(context, cipher, None, key, bytes(12)) == 1
            and openssl.EVP_EncryptUpdate(context, None, written, start, block.nbytes) == 1
            and openssl.EVP_EncryptFinal_ex(context, tag, written) == 1
            and openssl.EVP_CIPHER_CTX_ctrl(context, _GET_TAG, _TAG_BYTES, tag) == 1
        ):
            raise RuntimeError("OpenSSL could not read a block")
    finally:
        openssl.EVP_CIPHER_CTX_free(context)
    return tag.raw.hex()


@functools.cache
def library() -> Any:
    """Returns the OpenSSL that `hashlib` uses, or None if this Python hides it. SHA-256 then has to do."""
    try:
        with without_workspace():
            import _hashlib
        openssl = ctypes.CDLL(getattr(_hashlib, "__file__", None))
        openssl.EVP_CIPHER_CTX_new.restype = openssl.EVP_aes_128_gcm.restype = ctypes.c_void_p
    except (ImportError, OSError, AttributeError):
        return None
    return openssl
