//! The thread that reads `--control-login` again for the workers, which must never wait for a file.

use std::thread;
use std::time::Duration;

use crate::routes::Routes;

const INTERVAL: Duration = Duration::from_secs(1);

pub(super) fn run(routes: &Routes) {
    let Some(file) = &routes.settings().control_login else {
        return;
    };
    // Another thread may have read a new login since the workers started, so the first is news.
    let mut announced = None;
    loop {
        let login = Some(file.read());
        if login != announced {
            announced = login;
            routes.announce_change();
        }
        thread::sleep(INTERVAL);
    }
}
