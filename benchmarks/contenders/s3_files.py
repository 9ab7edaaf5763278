"""HDF5 files in a bucket, of which h5py fetches only the ranges that it needs."""

import functools
import io

import h5py


@functools.cache
def _bucket(url: str) -> object:
    import obstore.store

    return obstore.store.from_url(url)


def open_remote(url: str, name: str) -> h5py.File:
    return h5py.File(io.BufferedReader(RemoteFile(_bucket(url), name), 1 << 17))


class RemoteFile(io.RawIOBase):
    def __init__(self, store: object, name: str) -> None:
        self.store, self.name, self.size, self.at = store, name, store.head(name)["size"], 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self.at = offset + (0, self.at, self.size)[whence]
        return self.at

    def readinto(self, buffer: memoryview) -> int:
        length = max(0, min(len(buffer), self.size - self.at))
        if length:
            buffer[:length] = self.store.get_range(self.name, start=self.at, length=length)
        self.at += length
        return length
