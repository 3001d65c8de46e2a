//! One suite for every route to a server. The verbs routes need a device: see lab/README.md.

mod blocking;
mod cluster;
mod hostile;
mod redis_rs;
mod route;
mod streams;
mod tasks;
mod tls;
mod transfers;
mod valkey;
