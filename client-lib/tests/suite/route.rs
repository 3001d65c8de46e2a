//! The ways of reaching a server.

use std::process::Command;

use rdmux_client::{Connection, Frame, Resp3Frame};
use rdmux_testkit::{Client, Rdmux, Server, built, rdma_host};

pub(crate) struct Route {
    pub(crate) server: Server,
    /// It has no login.
    pub(crate) url: String,
    _gateway: Option<Rdmux>,
    _folder: tempfile::TempDir,
}

impl Route {
    pub(crate) fn new(name: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let server = match name {
            "valkey" => Server::valkey(&[]),
            _ => Server::redis(&[]),
        };
        let listen = match name {
            "gateway" => Some(format!("rdma://{}:0", rdma_host())),
            "shm" => Some(format!("shm://{}/ring", folder.path().display())),
            _ => None,
        };
        let gateway = listen.map(|listen| {
            let arguments = ["gateway", "--listen", &listen, "--upstream", &server.url()];
            let mut command = Command::new(built("rdmux"));
            command.args(arguments);
            if name == "gateway" {
                command.args(["--allow", &rdma_host()]);
            }
            let mut gateway = Rdmux::start(&mut command);
            gateway.process.await_output("connected to");
            gateway
        });
        let url = match (&gateway, name) {
            (Some(gateway), _) => gateway.url.clone(),
            (None, "valkey") => server.rdma_url(),
            (None, _) => server.url(),
        };
        Self {
            server,
            url,
            _gateway: gateway,
            _folder: folder,
        }
    }

    pub(crate) fn with(&self, options: &str) -> String {
        format!("{}?{options}", self.url)
    }

    pub(crate) fn connection(&self) -> Connection {
        Connection::open(&self.url).unwrap()
    }

    pub(crate) fn direct(&self) -> Client {
        self.server.client()
    }
}

pub(crate) fn text(frame: Frame) -> String {
    match frame {
        Frame::Null => "nil".into(),
        Frame::Number { data, .. } => data.to_string(),
        Frame::Array { data, .. } | Frame::Push { data, .. } => {
            data.into_iter().map(text).collect::<Vec<_>>().join(" ")
        }
        frame => frame.as_str().unwrap().into(),
    }
}

pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.worker_threads(2).enable_all().build().unwrap();
    let future = async { tokio::time::timeout(rdmux_testkit::PATIENCE, future).await };
    runtime.block_on(future).expect("it ends in time")
}

/// Runs each test over each route, as `test::route`.
macro_rules! suite {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use crate::route::Route;

            #[test]
            fn tcp() {
                super::$test(&mut Route::new("tcp"));
            }

            #[test]
            fn shm() {
                super::$test(&mut Route::new("shm"));
            }

            #[test]
            #[ignore = "needs an RDMA device"]
            fn valkey() {
                super::$test(&mut Route::new("valkey"));
            }

            #[test]
            #[ignore = "needs an RDMA device"]
            fn gateway() {
                super::$test(&mut Route::new("gateway"));
            }
        }
    )+};
}
pub(crate) use suite;
