from os import PathLike
from typing import final

from ._connection import Buffer

@final
class Settings:
    def __new__(
        cls,
        *,
        ring_size: int | None = None,
        source: str | None = None,
        tos: int | None = None,
        valkey_memlock: int | str | None = None,
        side_address: str | None = None,
        ssl_ca_certs: str | PathLike[str] | None = None,
        ssl_certfile: str | PathLike[str] | None = None,
        ssl_keyfile: str | PathLike[str] | None = None,
        ssl_server_name: str | None = None,
    ) -> Settings: ...

@final
class Pool:
    def __new__(
        cls,
        url: str,
        settings: Settings,
        links: int,
        connect_timeout: float | None,
        timeout: float | None,
    ) -> Pool: ...
    def fetch(self, keys: list[bytes], buffers: list[Buffer]) -> list[int | None]: ...
    def store(self, commands: list[list[bytes]], buffers: list[Buffer]) -> None: ...
    def count(self, commands: list[list[bytes]]) -> list[int]: ...

@final
class Stream:
    def __new__(
        cls,
        url: str,
        settings: Settings,
        connect_timeout: float | None,
        user: bytes | None,
        password: bytes | None,
    ) -> Stream: ...
    def await_open(self, timeout: float | None) -> None: ...
    def read_into(self, buffer: Buffer, timeout: float | None) -> int: ...
    def write(self, buffer: Buffer, timeout: float | None) -> int: ...
    def write_all(self, buffer: Buffer, timeout: float | None) -> None: ...
    def poll(self) -> None: ...
    def fileno(self) -> int: ...
    def park(self) -> float | None: ...
    def close(self, timeout: float) -> bool: ...
