//! The library behind `rdmux run`. It moves the bytes of a program's connections to rdmux onto shared memory.
//!
//! It imitates as little as it can. The descriptor stays a real socket, which carries any byte that a ring does not,
//! so blocking, timeouts, signals, back-pressure and errors are the kernel's own. A call that the library does not
//! see still works: rdmux moves a reply that stays unread to the socket. docs/run.md has the rules.
//!
//! It disturbs the program as little as it can. It starts no thread, handles no signal, keeps no
//! descriptor open, and leaves `errno` as the real call would. A call on any other descriptor costs
//! one look-up in a table.
//!
//! It is loaded into programs that it cannot serve, and must do them no harm. So proxy/build.rs strips the built file of
//! all that it would demand of a loader, and `host` decides what it may do.
//!
//! The *real* call is the C library's function of the same name. A descriptor is *followed* while
//! the library has an entry for it. A *promise* is what a ring's reader has told its writer
//! ([`rdmux_channel::Reader`]).
//!
//! | Module | Job |
//! |---|---|
//! | `calls` | The C functions that are taken over |
//! | `host`, `seccomp` | What the library may do in this process |
//! | `environment` | Leaving the library out of a new program that could not load it |
//! | `descriptors` | Which descriptors are followed, through `dup`, `close` and `fork` |
//! | `connection` | One connection's reads and writes |
//! | `wait`, `poll`, `epoll` | Waiting on rings as well as descriptors |

#![allow(unsafe_code)]

mod arch;
mod calls;
mod clock;
mod connection;
mod descriptors;
mod environment;
mod epoll;
mod host;
mod memory;
mod poll;
mod real;
mod seccomp;
mod spin;
mod table;
mod verbose;
mod wait;

/// The loader runs this before the program's `main`.
#[used]
#[unsafe(link_section = ".init_array")]
static START: extern "C" fn() = {
    extern "C" fn start() {
        real::keeping_errno(|| {
            calls::open::find_all();
            real::find_all();
            verbose::start();
            environment::start();
            host::start();
        });
    }
    start
};
