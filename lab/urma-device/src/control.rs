//! The calls that make, connect and delete objects.
//!
//! A reference stands for a pointer that liburma requires to be valid.

use std::ffi::c_int;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{ptr, thread};

use crate::abi::*;
use crate::engine::{self, Jetty};
use crate::objects::*;

static HAS_STARTED: AtomicBool = AtomicBool::new(false);
/// The start of a device, which is all that a caller may read: its name, padded.
static NAME: [u8; 64] = {
    let mut name = [0; 64];
    name.split_at_mut(5).0.copy_from_slice(b"test0");
    name
};

/// Defines the library's functions. A body gives an [`Outcome`], and `else` the result for a broken rule.
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty $body:block else $refusal:expr;)+) => {$(
        #[unsafe(no_mangle)]
        pub(crate) extern "C" fn $name($($argument: $kind),*) -> $result {
            $crate::control::attempt(stringify!($name), move || $body, $refusal)
        }
    )+};
}
pub(crate) use exports;

pub(crate) fn attempt<T>(name: &str, body: impl FnOnce() -> Outcome<T>, refusal: T) -> T {
    body().unwrap_or_else(|rule| {
        complain(&format!("{name}: {rule}"));
        refusal
    })
}

pub(crate) const REFUSED: Status = libc::EINVAL;
const NONE: Handle = ptr::null_mut();

fn has_fault(name: &str) -> bool {
    std::env::var("URMA_TEST_FAULT").is_ok_and(|fault| fault == name)
}

/// Hardware can take half a minute over a call. So does this, while the file `URMA_TEST_HOLD` exists.
fn wait_for_kernel() {
    let is_held =
        || std::env::var_os("URMA_TEST_HOLD").is_some_and(|path| Path::new(&path).exists());
    if is_held() {
        eprintln!("the URMA test device is holding a call");
    }
    while is_held() {
        thread::sleep(Duration::from_millis(1));
    }
}

/// Gives a descriptor to the caller, who puts it back.
fn lend<T>(descriptor: T, place: &mut Handle, length: &mut u32) -> Outcome<Status> {
    // SAFETY: It is zeroed memory of the right size, which `malloc` aligns for anything.
    unsafe {
        *place = libc::calloc(1, size_of::<T>());
        place.cast::<T>().write(descriptor);
    }
    *length = size_of::<T>() as u32;
    Ok(0)
}

fn put_back(descriptor: Handle) -> Outcome {
    // SAFETY: The caller had it from `lend`.
    unsafe { libc::free(descriptor) };
    Ok(())
}

exports! {
    fn urma_init(_settings: Handle) -> Status {
        Ok(match has_fault("init") {
            true => FAILED,
            false if HAS_STARTED.swap(true, Ordering::Relaxed) => libc::EEXIST,
            false => 0,
        })
    } else REFUSED;

    fn urma_get_device_list(count: &mut c_int) -> Option<Box<usize>> {
        require(HAS_STARTED.load(Ordering::Relaxed), "the library has not started, and the real one would hang")?;
        *count = (!has_fault("no-device")).into();
        Ok((*count > 0).then(|| Box::new(NAME.as_ptr().expose_provenance())))
    } else None;

    fn urma_free_device_list(_list: Box<usize>) -> () { Ok(()) } else ();

    fn urma_get_eid_list(_device: Handle, count: &mut u32) -> Option<Box<EidInfo>> {
        *count = 1;
        Ok(Some(Box::new(EidInfo { eid: EID, index: 3 })))
    } else None;

    fn urma_free_eid_list(_list: Box<EidInfo>) -> () { Ok(()) } else ();

    fn urma_query_device(_device: Handle, found: &mut DeviceAttributes) -> Status {
        (found.max_jfc_depth, found.max_jfs_depth, found.max_jfr_depth) = (2 * MAX_DEPTH, MAX_DEPTH, MAX_DEPTH);
        (found.max_message_size, found.max_write_size) = (1 << 31, MAX_MESSAGE);
        found.priorities[usize::from(PRIORITY)][1] = ALLOWS_RTP;
        Ok(0)
    } else REFUSED;

    fn urma_create_context(_device: Handle, eid_index: u32) -> Handle {
        require(eid_index == 3, "there is no entity id at that index")?;
        let events = Mailbox::new()?;
        Ok(publish(Arc::new(Context { _unused: [0; 5], async_fd: events.fd(), events }), &[]))
    } else NONE;

    fn urma_delete_context(context: Handle) -> Status {
        delete::<Context>(context, |_| Ok(())).map(|()| 0)
    } else REFUSED;

    fn urma_create_jfce(context: Handle) -> Handle {
        let (events, _) = (Mailbox::new()?, find::<Context>(context)?);
        Ok(publish(Arc::new(Jfce { _unused: 0, fd: events.fd(), events }), &[context]))
    } else NONE;

    fn urma_delete_jfce(jfce: Handle) -> Status {
        delete::<Jfce>(jfce, |_| Ok(())).map(|()| 0)
    } else REFUSED;

    fn urma_create_jfc(context: Handle, config: &JfcConfig) -> Handle {
        require((1..=2 * MAX_DEPTH).contains(&config.depth), "the depth is out of range")?;
        let jfc = Jfc { jfce: find(config.jfce)?, depth: config.depth as usize, state: Mutex::default() };
        Ok(publish(Arc::new(jfc), &[context, config.jfce]))
    } else NONE;

    fn urma_delete_jfc(jfc: Handle) -> Status {
        let rule = "an event has not been acknowledged, and the real library would wait for ever";
        delete(jfc, |jfc: &Jfc| require(lock(&jfc.state).unacknowledged == 0, rule)).map(|()| 0)
    } else REFUSED;

    fn urma_create_jfr(context: Handle, config: &JfrConfig) -> Handle {
        require((1..=MAX_DEPTH).contains(&config.depth), "the depth is out of range")?;
        require(config.mode == MODE_RC && config.flags == TOKEN_PLAIN_TEXT, "it must be reliable, with a token")?;
        let jfr = Jfr {
            jfc: find(config.jfc)?,
            depth: config.depth as usize,
            token: config.token,
            posted: Mutex::default(),
            changed: Default::default(),
        };
        Ok(publish(Arc::new(jfr), &[context, config.jfc]))
    } else NONE;

    fn urma_delete_jfr(jfr: Handle) -> Status {
        delete::<Jfr>(jfr, |_| Ok(())).map(|()| 0)
    } else REFUSED;

    fn urma_create_jetty(context: Handle, config: &JettyConfig) -> Handle {
        let (jfs, jfc, jfr) = (config.jfs, find::<Jfc>(config.jfs.jfc)?, find::<Jfr>(config.jfr)?);
        require(config.flags == SHARE_JFR, "these devices need share_jfr")?;
        require(jfs.mode == MODE_RC && jfs.priority == PRIORITY, "it must be reliable, at a priority that allows that")?;
        require(jfs.flags == SUSPEND_ON_ERROR, "hardware would carry on past a failed request")?;
        require((1..=MAX_DEPTH).contains(&jfs.depth), "the depth is out of range")?;
        require(jfc.depth > jfs.depth as usize + jfr.depth, "the JFC must hold both queues, and one record more")?;
        let id = JettyId { eid: EID, address_space: std::process::id(), number: next_number() };
        let listener = engine::address(id).and_then(|address| UnixListener::bind_addr(&address));
        let jetty = Arc::new(Jetty {
            context: find(context)?,
            id,
            jfc,
            jfr,
            depth: jfs.depth as usize,
            waits_for_receives: jfs.rnr_retry == RNR_RETRY_FOR_EVER,
            listener: listener.map_err(|_| "there is no descriptor to spare")?,
            state: Mutex::default(),
            changed: Default::default(),
        });
        jetty.start();
        Ok(publish(jetty, &[context, jfs.jfc, config.jfr]))
    } else NONE;

    fn urma_modify_jetty(jetty: Handle, attributes: &JettyAttributes) -> Status {
        require((attributes.mask, attributes.state) == (ATTRIBUTE_STATE, STATE_ERROR), "it can only be stopped")?;
        wait_for_kernel();
        find::<Jetty>(jetty)?.stop();
        Ok(0)
    } else REFUSED;

    fn urma_delete_jetty(jetty: Handle) -> Status {
        let check = |jetty: &Jetty| {
            let is_drained = lock(&jetty.jfc.state).records.is_empty();
            let state = lock(&jetty.state);
            require(state.peer.is_none(), "it is still bound")?;
            require(state.has_flushed && is_drained, "it has not been stopped and drained")
        };
        delete(jetty, check).map(|()| 0)
    } else libc::EPERM;

    fn urma_register_seg(context: Handle, config: &SegmentConfig) -> Handle {
        let access = config.flags >> REGISTER_ACCESS_SHIFT;
        require([ACCESS_LOCAL_ONLY, ACCESS_READ, ACCESS_READ | ACCESS_WRITE].contains(&access), "that access is refused")?;
        require(config.flags & TOKEN_POLICY_MASK == TOKEN_PLAIN_TEXT, "it must have a token")?;
        require(config.address.is_multiple_of(4096) && config.length.is_multiple_of(4096), "it must be whole pages")?;
        let registration = Registration {
            address: config.address,
            length: config.length,
            access,
            token_id: next_number(),
            token: config.token,
            is_live: Mutex::new(true),
        };
        Ok(publish(Arc::new(registration), &[context]))
    } else NONE;

    fn urma_unregister_seg(segment: Handle) -> Status {
        *lock(&find::<Registration>(segment)?.is_live) = false;
        delete::<Registration>(segment, |_| Ok(())).map(|()| 0)
    } else REFUSED;

    fn urma_get_rjetty(jetty: Handle, place: &mut Handle, length: &mut u32) -> Status {
        let id = find::<Jetty>(jetty)?.id;
        lend(RemoteJetty { id, mode: MODE_RC, policy: 0, kind: TARGET_JETTY, flags: TOKEN_PLAIN_TEXT, protocol: 0 }, place, length)
    } else REFUSED;

    fn urma_put_rjetty(descriptor: Handle) -> () { put_back(descriptor) } else ();

    fn urma_get_seg_ctx(segment: Handle, place: &mut Handle, length: &mut u32) -> Status {
        let memory = find::<Registration>(segment)?;
        let descriptor = Segment {
            eid: EID,
            address_space: std::process::id(),
            address: memory.address.to_ne_bytes(),
            length: memory.length,
            attributes: TOKEN_PLAIN_TEXT | memory.access << REGISTER_ACCESS_SHIFT,
            token_id: memory.token_id,
        };
        lend(descriptor, place, length)
    } else REFUSED;

    fn urma_put_seg_ctx(descriptor: Handle) -> () { put_back(descriptor) } else ();

    fn urma_import_jetty(context: Handle, remote: &RemoteJetty, token: &u32) -> Handle {
        require((remote.mode, remote.kind) == (MODE_RC, TARGET_JETTY), "it is not a reliable Jetty")?;
        Ok(publish(Arc::new(ImportedJetty { id: remote.id, token: *token }), &[context]))
    } else NONE;

    fn urma_unimport_jetty(target: Handle) -> Status {
        let is_bound = |jetty: &Jetty| lock(&jetty.state).peer.is_some_and(|(_, bound)| bound == target.addr());
        delete::<ImportedJetty>(target, |_| require(search(is_bound).is_none(), "it is still bound")).map(|()| 0)
    } else REFUSED;

    fn urma_import_seg(context: Handle, remote: &Segment, token: &u32, _address: u64, flags: u32) -> Handle {
        require(flags == (ACCESS_READ | ACCESS_WRITE) << IMPORT_ACCESS_SHIFT, "it must be to read and write, unmapped")?;
        Ok(publish(Arc::new(ImportedSegment { token_id: remote.token_id, token: *token }), &[context]))
    } else NONE;

    fn urma_unimport_seg(segment: Handle) -> Status {
        delete::<ImportedSegment>(segment, |_| Ok(())).map(|()| 0)
    } else REFUSED;

    fn urma_bind_jetty(jetty: Handle, target: Handle) -> Status {
        wait_for_kernel();
        let peer = (*find::<ImportedJetty>(target)?, target.addr());
        Ok(lock(&find::<Jetty>(jetty)?.state).peer.replace(peer).map_or(0, |_| libc::EEXIST))
    } else REFUSED;

    fn urma_unbind_jetty(jetty: Handle) -> Status {
        lock(&find::<Jetty>(jetty)?.state).peer.take().map(|_| 0).ok_or("it is not bound")
    } else REFUSED;
}
