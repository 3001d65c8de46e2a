//! Where Soft-RoCE is as strict as a card.

use std::time::{Duration, Instant};

use rdma_sys::ibv_qp_state::*;
use rdma_sys::ibv_wc_status::*;
use rdma_sys::rdma_cm_event_type::*;
use rdma_sys::*;
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::cm::{Id, PATIENCE_MILLIS, ok};
use crate::end::*;
use crate::processes::{Far, alone};

/// Holds this thread to a locked-memory limit, even as root.
pub(crate) fn limit_locked_memory(bytes: u64) {
    let limit = Rlimit {
        current: Some(bytes),
        maximum: Some(bytes),
    };
    setrlimit(Resource::Memlock, limit).unwrap();
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, sets).unwrap();
}

#[test]
#[ignore = "needs an RDMA device"]
fn writes_and_sends_change_exactly_their_bytes() {
    let (near, far) = pair(PLAN);
    for (index, byte) in near.memory.bytes().iter_mut().enumerate() {
        *byte = (index % 251) as u8 + 1;
    }
    // Within and across the partial pages at each end.
    let spans = [
        (0, 1),
        (63, 130),
        (3990, 12),
        (5000, 64),
        (16_280, 9),
        (SIZE - 1, 1),
        (0, SIZE),
    ];
    for (offset, length) in spans {
        for target in [far.memory.remote(offset), None] {
            far.memory.bytes().fill(0);
            ok(far.receive(7, far.memory.at(offset, length)));
            assert_eq!(near.send(length, target), IBV_WC_SUCCESS);
            let done = far.completion();
            let opcode = target.map_or(ibv_wc_opcode::IBV_WC_RECV, |_| {
                ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM
            });
            assert_eq!(
                (done.wr_id, done.status, done.opcode, done.byte_len),
                (7, 0, opcode, length as u32)
            );
            let mut expected = vec![0; SIZE];
            expected[offset..][..length].copy_from_slice(&near.memory.bytes()[..length]);
            assert!(far.memory.bytes() == expected, "{length} bytes at {offset}");
        }
    }
    let kept = far.memory.bytes();
    far.memory.deregister();
    assert!(kept == near.memory.bytes());
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_write_needs_a_live_key_of_the_domain_with_the_right_and_the_room() {
    let targets: [fn(&End, &End) -> _; 5] = [
        |_, far| far.memory.remote(SIZE - 7),
        |_, far| {
            far.memory
                .remote(0)
                .map(|(address, key)| (address - 1, key))
        },
        |near, _| near.memory.remote(0),
        |_, far| Memory::register(far.pd, 64, LOCAL_WRITE).unwrap().remote(0),
        |_, far| far.memory.remote(0).inspect(|_| far.memory.deregister()),
    ];
    for target in targets {
        let (near, far) = pair(PLAN);
        (0..2).for_each(|id| ok(far.receive(id, far.memory.at(0, 0))));
        assert_eq!(near.send(8, far.memory.remote(SIZE - 8)), IBV_WC_SUCCESS);
        assert_eq!(near.send(8, target(&near, &far)), IBV_WC_REM_ACCESS_ERR);
        assert_eq!(near.query().qp_state, IBV_QPS_ERR);
        eventually("the far end fails", || {
            (far.query().qp_state == IBV_QPS_ERR).then_some(())
        });
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_request_needs_a_local_key_that_covers_it() {
    let elements: [fn(&End, &End) -> _; 2] = [
        |near, _| near.memory.at(SIZE - 7, 8),
        |_, far| far.memory.at(0, 8),
    ];
    for element in elements {
        let (near, far) = pair(PLAN);
        ok(far.receive(0, far.memory.at(0, 8)));
        ok(near.post(1, element(&near, &far), None, 0));
        // Soft-RoCE calls another domain's key an operation error, and usually flushes the request first.
        let status = near.completion().status;
        let failures = [
            IBV_WC_LOC_PROT_ERR,
            IBV_WC_LOC_QP_OP_ERR,
            IBV_WC_WR_FLUSH_ERR,
        ];
        assert!(failures.contains(&status), "{status}");
        assert!(far.poll().unwrap().is_none());
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn remote_write_access_needs_local_write_access() {
    let (near, _far) = pair(PLAN);
    let error = Memory::register(near.pd, 64, WRITABLE & !LOCAL_WRITE)
        .err()
        .unwrap();
    assert_eq!(error.raw_os_error(), Some(libc::EINVAL));
}

#[test]
#[ignore = "needs an RDMA device"]
fn each_change_of_state_takes_exactly_its_attributes() {
    let (listener, port) = Id::listen();
    let _near = End::request(port, PLAN);
    let end = End::new(listener.expect(RDMA_CM_EVENT_CONNECT_REQUEST), PLAN);
    for (state, skipped) in [
        (IBV_QPS_INIT, Some(IBV_QPS_RTR)),
        (IBV_QPS_RTR, Some(IBV_QPS_RTS)),
        (IBV_QPS_RTS, None),
    ] {
        if let Some((attributes, mask)) = skipped.map(|state| end.id.attributes(state)) {
            assert_eq!(end.modify(attributes, mask), libc::EINVAL);
        }
        let mask = end.id.attributes(state).1;
        let lacking = (1..31)
            .map(|bit| mask & !(1 << bit))
            .filter(|less| *less != mask);
        for wrong in lacking.chain([mask | ibv_qp_attr_mask::IBV_QP_QKEY.0 as i32]) {
            assert_eq!(
                end.modify(end.id.attributes(state).0, wrong),
                libc::EINVAL,
                "{wrong:#x}"
            );
        }
        end.enter(&[state]);
        assert_eq!(end.query().qp_state, state);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn receives_and_inline_bytes_are_limited() {
    let (near, far) = pair(PLAN);
    (0..far.capacity.max_recv_wr).for_each(|_| ok(far.receive(0, far.memory.at(0, SIZE))));
    assert_eq!(far.receive(0, far.memory.at(0, SIZE)), libc::ENOMEM);
    let most = near.capacity.max_inline_data as usize;
    assert_ne!(near.post(1, near.memory.at(0, most + 1), None, INLINE), 0);
    ok(near.post(1, near.memory.at(0, most), None, INLINE));
    assert_eq!(far.completion().byte_len, most as u32);
}

#[test]
#[ignore = "needs an RDMA device"]
fn requests_wait_in_order_for_receives_and_keep_their_inline_bytes() {
    let (near, far) = pair(PLAN);
    for id in 1..=3 {
        near.memory.bytes()[0] = id;
        let element = ibv_sge {
            lkey: 0,
            ..near.memory.at(0, 1)
        };
        ok(near.post(id.into(), element, None, INLINE | SIGNALLED));
    }
    for id in 1..=3 {
        assert!(near.poll().unwrap().is_none());
        ok(far.receive(0, far.memory.at(0, 1)));
        assert_eq!(
            (far.completion().status, far.memory.bytes()[0]),
            (IBV_WC_SUCCESS, id)
        );
        assert_eq!(near.completion().wr_id, id.into());
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_accepting_side_sets_the_rnr_retries_and_a_timer_of_0_is_655_ms() {
    let (near, _far) = pair(Plan {
        rnr_retries: 1,
        rnr_timer: 0,
        ..PLAN
    });
    assert_eq!(near.query().rnr_retry, 1);
    let start = Instant::now();
    assert_eq!(near.send(1, None), IBV_WC_RNR_RETRY_EXC_ERR);
    assert!(start.elapsed() > Duration::from_millis(640));
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_error_state_flushes_all_work_and_answers_nothing() {
    let (near, far) = pair(Plan {
        ack_timeout: 14,
        ..PLAN
    });
    ok(far.receive(5, far.memory.at(0, 8)));
    far.stop();
    let flushed = far.completion();
    assert_eq!((flushed.wr_id, flushed.status), (5, IBV_WC_WR_FLUSH_ERR));
    (1..=2).for_each(|id| ok(near.post(id, near.memory.at(0, 8), None, 0)));
    let ends = [(); 2]
        .map(|()| near.completion())
        .map(|done| (done.wr_id, done.status));
    assert_eq!(ends, [(1, IBV_WC_RETRY_EXC_ERR), (2, IBV_WC_WR_FLUSH_ERR)]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn only_a_completion_after_arming_wakes_and_only_once() {
    let (near, far) = pair(PLAN);
    let deliver = || {
        ok(far.receive(0, far.memory.at(0, 8)));
        assert_eq!(near.send(8, None), IBV_WC_SUCCESS);
    };
    deliver();
    far.completion();
    far.arm();
    assert!(!far.is_woken(0));
    deliver();
    assert!(far.is_woken(PATIENCE_MILLIS));
    deliver();
    assert!(!far.is_woken(0));
}

#[test]
#[ignore = "needs an RDMA device"]
fn an_overrun_completion_queue_fails() {
    let (near, far) = pair(Plan { entries: 3, ..PLAN });
    for _ in 0..4 {
        ok(far.receive(0, far.memory.at(0, 8)));
        ok(near.post(1, near.memory.at(0, 8), None, SIGNALLED));
        eventually("it arrives", || far.poll().unwrap());
    }
    assert!(near.async_event() == ibv_event_type::IBV_EVENT_CQ_ERR);
}

#[test]
#[ignore = "needs an RDMA device"]
fn an_object_in_use_cannot_be_destroyed() {
    let (end, _far) = pair(PLAN);
    // SAFETY: Each object is live until a call on it succeeds.
    unsafe {
        assert_eq!(ibv_destroy_cq(end.cq), libc::EBUSY);
        assert_eq!(ibv_destroy_comp_channel(end.channel), libc::EBUSY);
        end.memory.deregister();
        assert_eq!(ibv_dealloc_pd(end.pd), libc::EBUSY);
        let memory = Memory::register(end.pd, 64, 0).unwrap();
        end.destroy_queue_pair();
        assert_eq!(ibv_dealloc_pd(end.pd), libc::EBUSY);
        memory.deregister();
        ok(ibv_destroy_cq(end.cq));
        ok(ibv_destroy_comp_channel(end.channel));
        ok(ibv_dealloc_pd(end.pd));
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn destroying_a_completion_queue_waits_for_its_events_to_be_acknowledged() {
    let (end, _far) = pair(PLAN);
    ok(end.receive(0, end.memory.at(0, 8)));
    end.arm();
    end.stop();
    assert!(end.is_woken(PATIENCE_MILLIS));
    end.destroy_queue_pair();
    let (address, (sender, destroyed)) = (end.cq.expose_provenance(), std::sync::mpsc::channel());
    std::thread::spawn(move || {
        // SAFETY: The queue is live until its event is acknowledged.
        sender.send(unsafe { ibv_destroy_cq(std::ptr::with_exposed_provenance_mut(address)) })
    });
    assert!(destroyed.recv_timeout(Duration::from_millis(200)).is_err());
    // SAFETY: As above.
    unsafe { ibv_ack_cq_events(end.cq, 1) };
    assert_eq!(destroyed.recv_timeout(Duration::from_secs(20)), Ok(0));
}

#[test]
#[ignore = "needs an RDMA device"]
fn registration_honours_the_locked_memory_limit() {
    alone(&[], || {
        let (end, _far) = pair(PLAN);
        limit_locked_memory(1 << 20);
        let register = || Memory::register(end.pd, 600 << 10, WRITABLE);
        let first = register().unwrap();
        assert_eq!(register().err().unwrap().raw_os_error(), Some(libc::ENOMEM));
        first.deregister();
        register().unwrap();
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_forked_child_cannot_change_its_parents_memory() {
    let (end, _far) = pair(PLAN);
    let bytes = end.memory.bytes().as_mut_ptr();
    // SAFETY: The child only writes to the region, from its edge inwards, and ends. It may lack the pages.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            (0..SIZE).for_each(|offset| bytes.add(offset).write_volatile(1));
            libc::_exit(0);
        }
        assert_eq!(libc::waitpid(child, &mut 0, 0), child);
    }
    assert!(end.memory.bytes().iter().all(|byte| *byte == 0));
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_stopped_peer_acknowledges_and_a_killed_one_disconnects() {
    let (near, far) = Far::connect(
        &[],
        Plan {
            ack_timeout: 16,
            ..PLAN
        },
    );
    far.pause();
    (0..3).for_each(|_| assert_eq!(near.send(SIZE, far.target), IBV_WC_SUCCESS));
    let target = far.target;
    drop(far);
    near.id.expect(RDMA_CM_EVENT_DISCONNECTED);
    assert_eq!(near.send(8, target), IBV_WC_RETRY_EXC_ERR);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_rejection_says_whether_anything_listens() {
    let (listener, port) = Id::listen();
    let rejection = |end: End| Some(end.id.event()).map(|(kind, status, _)| (kind, status));
    let refused = End::request(port, PLAN);
    listener.expect(RDMA_CM_EVENT_CONNECT_REQUEST).destroy();
    assert_eq!(rejection(refused), Some((RDMA_CM_EVENT_REJECTED, 28)));
    listener.destroy();
    assert_eq!(
        rejection(End::request(port, PLAN)),
        Some((RDMA_CM_EVENT_REJECTED, 8))
    );
}

#[test]
#[ignore = "needs an RDMA device"]
fn objects_come_and_go_on_one_thread_while_another_posts_and_polls() {
    let (near, far) = pair(PLAN);
    let (pd, cq, cap) = (
        far.pd.expose_provenance(),
        far.cq.expose_provenance(),
        far.capacity,
    );
    let churn = std::thread::spawn(move || {
        let (pd, cq) = (
            std::ptr::with_exposed_provenance_mut(pd),
            std::ptr::with_exposed_provenance_mut(cq),
        );
        for _ in 0..100 {
            let memory = Memory::register(pd, SIZE, WRITABLE).unwrap();
            // SAFETY: The domain and the queue are live, and zeros are valid attributes.
            unsafe {
                let qp_type = ibv_qp_type::IBV_QPT_RC;
                let mut wish = ibv_qp_init_attr {
                    send_cq: cq,
                    recv_cq: cq,
                    cap,
                    qp_type,
                    ..std::mem::zeroed()
                };
                let qp = ibv_create_qp(pd, &mut wish);
                assert!(!qp.is_null());
                ok(ibv_destroy_qp(qp));
            }
            memory.deregister();
        }
    });
    for id in (0..).take_while(|id| *id == 0 || !churn.is_finished()) {
        near.memory.bytes()[0] = id as u8;
        ok(far.receive(id, far.memory.at(0, 0)));
        assert_eq!(near.send(1, far.memory.remote(0)), IBV_WC_SUCCESS);
        assert_eq!(
            (far.completion().wr_id, far.memory.bytes()[0]),
            (id, id as u8)
        );
    }
    churn.join().unwrap();
}
