//! One suite for every transport. The verbs runs need a device: see lab/README.md.

mod faults;
mod harness;
mod passing;
mod shm;
mod sockets;
mod streams;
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
    (@one $test:ident $transport:ident) => {
        #[test]
        fn $transport() {
            super::$test(&crate::tests::harness::Site::new(stringify!($transport)));
        }
    };
}
use suite;
