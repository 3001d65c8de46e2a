from os import PathLike
from typing import Any, final

from ._engine import Buffer, Kind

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
        authorities: str | None = None,
        checks_authority: bool = True,
        checks_name: bool = True,
        needs_tls13: bool = False,
    ) -> Settings: ...

@final
class Engine:
    def __new__(
        cls,
        url: str,
        settings: Settings,
        links: int,
        connect_timeout: float | None,
        timeout: float | None,
    ) -> Engine: ...
    def submit(
        self,
        kind: Kind,
        keys: list[bytes],
        values: list[list[Buffer]],
        seconds: int | None,
        doorbell: Doorbell | None,
    ) -> Batch: ...

@final
class Batch:
    @property
    def number(self) -> int: ...
    def wait(self) -> None: ...
    def cancel(self) -> None: ...
    def outcomes(self) -> list[Any]: ...

@final
class Doorbell:
    def __new__(cls) -> Doorbell: ...
    def fileno(self) -> int: ...
    def take(self) -> list[int]: ...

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
