//! One suite for every transport. The verbs runs need a device: see lab/README.md.

mod faults;
mod harness;
mod passing;
mod shm;
mod sockets;
mod streams;
#[cfg(feature = "tls")]
mod tls;
mod urma;
#[cfg(feature = "verbs")]
mod verbs;

/// Runs each test over each of the transports, as `test::transport`.
macro_rules! suite {
    ($transports:tt: $($test:ident),+ $(,)?) => {
        $(mod $test { super::suite!(@each $test $transports); })+
    };
    (@each $test:ident [$($transport:ident),+]) => {
        $(super::suite!(@one $test $transport);)+
    };
    (@one $test:ident rdma) => {
        #[cfg(feature = "verbs")]
        #[test]
        #[ignore = "needs an RDMA device"]
        fn rdma() {
            super::$test(&crate::tests::harness::Site::new("rdma"));
        }
    };
    (@one $test:ident tls) => {
        super::suite!(@encrypted $test tcp_tls "tcp+tls");
        super::suite!(@encrypted $test shm_tls "shm+tls");
        super::suite!(@encrypted $test urma_tls "urma+tls");
        #[cfg(feature = "verbs")]
        super::suite!(@encrypted $test rdma_tls "rdma+tls" #[ignore = "needs an RDMA device"]);
    };
    (@encrypted $test:ident $name:ident $scheme:literal $(#[$attribute:meta])?) => {
        #[cfg(feature = "tls")]
        #[test]
        $(#[$attribute])?
        fn $name() {
            super::$test(&crate::tests::harness::Site::new($scheme));
        }
    };
    (@one $test:ident $transport:ident) => {
        #[test]
        fn $transport() {
            super::$test(&crate::tests::harness::Site::new(stringify!($transport)));
        }
    };
}
use suite;
