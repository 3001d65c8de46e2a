//! A software RDMA card with the interface of libibverbs and librdmacm. No shipped program depends on it.
//! `lab/card` runs a command on it, and lab/README.md lists its settings and its limits.
//!
//! Each process is a *port* on one fabric, with a folder of shared files. The thread that posts a request
//! does the work of both cards: it checks the request against what the peer has published, copies the bytes
//! into the peer's memory, and completes the peer's receive. Processes share no lock, so a stopped or killed
//! one holds nobody up.
//!
//! | Module | Job |
//! |---|---|
//! | `api` | The exported C functions |
//! | `cm` | Connection management, over Unix sockets |
//! | `queue_pair` | States, sending and receiving |
//! | `completion` | Completion queues and their channels |
//! | `domain`, `window` | Registered memory, as its owner and as a peer see it |
//!
//! Within a process, locks are taken in the order of that table.

#![cfg(feature = "verbs")]
#![allow(unsafe_code)]

mod api;
mod cm;
mod completion;
mod context;
mod domain;
mod locked;
mod per_process;
mod port;
mod queue_pair;
mod settings;
mod shared;
mod threads;
mod window;
