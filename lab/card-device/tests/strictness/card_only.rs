//! The card's settings, and where it is stricter than Soft-RoCE.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, fs, ptr};

use rdma_sys::ibv_qp_state::*;
use rdma_sys::ibv_wc_status::*;
use rdma_sys::rdma_cm_event_type::*;
use rdma_sys::*;

use crate::any_device::limit_locked_memory;
use crate::cm::{Id, ok};
use crate::end::*;
use crate::processes::{Far, alone};

fn rnr_naks() -> u64 {
    let folder = env::var("CARD_COUNTERS").unwrap();
    fs::metadata(Path::new(&folder).join("rnr_naks"))
        .unwrap()
        .len()
}

#[test]
#[ignore = "needs the software card"]
fn unsignalled_work_holds_its_slot_until_a_later_completion_is_polled() {
    let (near, far) = pair(PLAN);
    let send = |flags| near.post(1, near.memory.at(0, 8), None, flags);
    for _ in 0..2 {
        for slot in (0..near.capacity.max_send_wr).rev() {
            ok(far.receive(0, far.memory.at(0, 8)));
            ok(send(if slot == 0 { SIGNALLED } else { 0 }));
            far.completion();
        }
        assert_eq!(send(SIGNALLED), libc::ENOMEM);
        assert_eq!(near.completion().status, IBV_WC_SUCCESS);
    }
}

#[test]
#[ignore = "needs the software card"]
fn work_is_refused_before_its_state() {
    let end = End::new(Id::towards(1), PLAN);
    assert_eq!(end.receive(0, end.memory.at(0, 8)), libc::EINVAL);
    end.enter(&[IBV_QPS_INIT]);
    ok(end.receive(0, end.memory.at(0, 8)));
    assert_eq!(end.post(1, end.memory.at(0, 8), None, 0), libc::EINVAL);
}

#[test]
#[ignore = "needs the software card"]
fn a_send_that_outgrows_its_receive_fails_both_ends() {
    let (near, far) = pair(PLAN);
    ok(far.receive(0, far.memory.at(0, 8)));
    assert_eq!(near.send(9, None), IBV_WC_REM_INV_REQ_ERR);
    assert_eq!(far.completion().status, IBV_WC_LOC_LEN_ERR);
    assert_eq!(far.memory.bytes()[8], 0);
}

#[test]
#[ignore = "needs the software card"]
fn receives_that_overrun_a_completion_queue_fail_it_and_their_queue_pair() {
    let (near, far) = pair(Plan { entries: 3, ..PLAN });
    for _ in 0..4 {
        ok(far.receive(0, far.memory.at(0, 8)));
        assert_eq!(near.send(8, None), IBV_WC_SUCCESS);
    }
    assert!(far.poll().is_err());
    assert!(far.async_event() == ibv_event_type::IBV_EVENT_CQ_ERR);
    assert!(far.async_event() == ibv_event_type::IBV_EVENT_QP_FATAL);
}

#[test]
#[ignore = "needs the software card"]
fn memory_can_be_registered_twice_and_with_relaxed_ordering() {
    const RELAXED_ORDERING: u32 = 1 << 20;
    let (near, far) = pair(PLAN);
    let start = far.memory.bytes().as_mut_ptr();
    let (base, access) = (start.addr() as u64, WRITABLE | RELAXED_ORDERING);
    // SAFETY: The domain is live, and the memory is never freed.
    let again = unsafe { ibv_reg_mr_iova2(far.pd, start.cast(), SIZE, base, access) };
    assert!(!again.is_null());
    for (byte, memory) in [(1, Memory(again)), (2, far.memory)] {
        near.memory.bytes().fill(byte);
        ok(far.receive(0, far.memory.at(0, 0)));
        assert_eq!(near.send(SIZE, memory.remote(0)), IBV_WC_SUCCESS);
        far.completion();
        assert!(far.memory.bytes() == [byte; SIZE]);
    }
}

#[test]
#[ignore = "needs the software card"]
fn a_killed_processs_files_are_freed() {
    let (near, far) = Far::connect(&[], PLAN);
    // SAFETY: Any sixteen bytes are a GID.
    let port = u128::from_be_bytes(unsafe { near.query().ah_attr.grh.dgid.raw });
    let folder = Path::new(&env::var("CARD_FABRIC").unwrap()).join(format!("{port:x}"));
    assert!(folder.exists());
    drop(far);
    eventually("the folder goes", || (!folder.exists()).then_some(()));
}

#[test]
#[ignore = "needs the software card"]
fn set_up_calls_can_be_slow() {
    alone(&[("CARD_SETUP_MICROS", "20000")], || {
        let (id, start) = (Id::towards(1), Instant::now());
        // A domain, a completion queue, a queue pair and a region are made, and one is changed and destroyed.
        let end = End::new(id, PLAN);
        end.enter(&[IBV_QPS_INIT]);
        end.destroy_queue_pair();
        assert!(start.elapsed() >= 6 * Duration::from_millis(20));
    });
}

#[test]
#[ignore = "needs the software card"]
fn queues_can_count_as_locked_memory() {
    alone(&[("CARD_LOCKS_QUEUES", "1")], || {
        let context = Id::towards(1).raw().verbs;
        limit_locked_memory(300 << 10);
        let create = || {
            // SAFETY: The context is live.
            unsafe { ibv_create_cq(context, 2048, ptr::null_mut(), ptr::null_mut(), 0) }
        };
        assert!(!create().is_null());
        assert!(create().is_null());
    });
}

#[test]
#[ignore = "needs the software card"]
fn a_packet_over_the_far_ports_mtu_is_lost() {
    let (near, far) = Far::connect(
        &[("CARD_MTU", "1024")],
        Plan {
            ack_timeout: 12,
            ..PLAN
        },
    );
    let route = &near.id.raw().route;
    assert_eq!(route.num_paths, 1);
    // SAFETY: There is one path.
    let mtu = unsafe { (*route.path_rec).mtu };
    assert_eq!(u32::from(mtu), ibv_mtu::IBV_MTU_4096);
    assert_eq!(near.send(1024, far.target), IBV_WC_SUCCESS);
    let start = Instant::now();
    assert_eq!(near.send(1025, far.target), IBV_WC_RETRY_EXC_ERR);
    assert!(start.elapsed() >= 3 * Duration::from_nanos(4096 << 12));
}

#[test]
#[ignore = "needs the software card"]
fn each_rnr_nak_is_counted() {
    let (near, _far) = pair(Plan {
        rnr_retries: 3,
        ..PLAN
    });
    let before = rnr_naks();
    assert_eq!(near.send(8, None), IBV_WC_RNR_RETRY_EXC_ERR);
    assert_eq!(rnr_naks() - before, 4);
}

#[test]
#[ignore = "needs the software card"]
fn rnr_retry_can_be_absent() {
    alone(&[("CARD_RNR_RETRY", "0")], || {
        let (near, _far) = pair(PLAN);
        assert_eq!(near.query().rnr_retry, 7);
        assert_eq!(near.send(8, None), IBV_WC_RNR_RETRY_EXC_ERR);
    });
}

#[test]
#[ignore = "needs the software card"]
fn on_iwarp_connecting_readies_the_queue_pair_and_a_missing_receive_ends_it() {
    alone(&[("CARD_IWARP", "1")], || {
        let (near, far) = pair(PLAN);
        assert!(near.id.is_iwarp());
        assert_eq!(near.query().qp_state, IBV_QPS_RTS);
        ok(far.receive(0, far.memory.at(0, 0)));
        assert_eq!(near.send(SIZE, far.memory.remote(0)), IBV_WC_SUCCESS);
        assert_eq!(near.send(8, None), IBV_WC_REM_OP_ERR);
        near.id.expect(RDMA_CM_EVENT_DISCONNECTED);
        far.id.expect(RDMA_CM_EVENT_DISCONNECTED);
    });
}

#[test]
#[ignore = "needs the software card"]
fn a_number_is_stale_until_its_connection_has_left_time_wait() {
    alone(&[("CARD_STALE_QPN", "1")], || {
        let (listener, port) = Id::listen();
        let assert_stale = |number| {
            let end = End::request(port, PLAN);
            let (kind, status, _) = end.id.event();
            assert_eq!(
                (end.number(), kind, status),
                (number, RDMA_CM_EVENT_REJECTED, 10)
            );
            end.destroy_queue_pair();
        };
        let (near, far) = pair(PLAN);
        let number = near.number();
        near.destroy_queue_pair();
        assert_stale(number);
        near.id.disconnect();
        far.id.expect(RDMA_CM_EVENT_DISCONNECTED).disconnect();
        near.id.expect(RDMA_CM_EVENT_DISCONNECTED);
        assert_stale(number);
        near.id.expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);

        let near = End::request(port, PLAN);
        End::accept(listener, PLAN);
        near.finish_connecting();
        near.destroy_queue_pair();
        near.id.destroy();
        assert_stale(number);
    });
}
