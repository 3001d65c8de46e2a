//! The device refuses what it is said to. Otherwise passing on it would show nothing.

use std::ptr::null_mut;

use crate::abi::*;
use crate::control::*;
use crate::data::*;

const TOKEN: u32 = 77;

#[repr(align(4096))]
struct Page([u8; 4096]);

/// A Jetty that does not wait for the peer's receives, and a page that may be written.
struct End {
    context: Handle,
    jfc: Handle,
    jetty: Handle,
    segment: Handle,
    address: u64,
    target: Handle,
    peer_segment: Handle,
}

impl End {
    fn new() -> Self {
        let context = urma_create_context(null_mut(), 3);
        let jfc = urma_create_jfc(
            context,
            &JfcConfig {
                depth: 9,
                jfce: urma_create_jfce(context),
                ..Default::default()
            },
        );
        let jfr = JfrConfig {
            depth: 4,
            flags: TOKEN_PLAIN_TEXT,
            mode: MODE_RC,
            jfc,
            token: TOKEN,
            ..Default::default()
        };
        let jfs = JfsConfig {
            depth: 4,
            flags: SUSPEND_ON_ERROR,
            mode: MODE_RC,
            priority: crate::objects::PRIORITY,
            jfc,
            ..Default::default()
        };
        let config = JettyConfig {
            flags: SHARE_JFR,
            jfs,
            jfr: urma_create_jfr(context, &jfr),
            ..Default::default()
        };
        let address = Box::leak(Box::new(Page([0; 4096])))
            .0
            .as_mut_ptr()
            .expose_provenance() as u64;
        let flags = TOKEN_PLAIN_TEXT | (ACCESS_READ | ACCESS_WRITE) << REGISTER_ACCESS_SHIFT;
        let segment = urma_register_seg(
            context,
            &SegmentConfig {
                address,
                length: 4096,
                token: TOKEN,
                flags,
                ..Default::default()
            },
        );
        let jetty = urma_create_jetty(context, &config);
        Self {
            context,
            jfc,
            jetty,
            segment,
            address,
            target: null_mut(),
            peer_segment: null_mut(),
        }
    }

    fn bind(&mut self, peer: &Self, [jetty_token, segment_token]: [u32; 2]) {
        let (mut jetty, mut segment) = (null_mut(), null_mut());
        urma_get_rjetty(peer.jetty, &mut jetty, &mut 0);
        urma_get_seg_ctx(peer.segment, &mut segment, &mut 0);
        // SAFETY: They have just been lent.
        let (jetty, segment) = unsafe { (&*jetty.cast(), &*segment.cast()) };
        self.target = urma_import_jetty(self.context, jetty, &jetty_token);
        self.peer_segment = urma_import_seg(
            self.context,
            segment,
            &segment_token,
            0,
            (ACCESS_READ | ACCESS_WRITE) << IMPORT_ACCESS_SHIFT,
        );
        assert_eq!(urma_bind_jetty(self.jetty, self.target), 0);
    }

    fn element(&self) -> Element {
        Element {
            address: self.address,
            length: 8,
            segment: self.segment,
            user_segment: null_mut(),
        }
    }

    /// The record's status, or `None` if the post was refused.
    fn write(&self, address: u64) -> Option<u32> {
        let (mut source, mut destination) = (
            self.element(),
            Element {
                address,
                segment: self.peer_segment,
                ..self.element()
            },
        );
        let request = SendRequest {
            opcode: OPCODE_WRITE_IMM,
            flags: STRONG_ORDER | FENCE | SIGNALLED,
            target: self.target,
            source: Elements {
                first: &mut source,
                count: 1,
            },
            destination: Elements {
                first: &mut destination,
                count: 1,
            },
            ..Default::default()
        };
        (urma_post_jetty_send_wr(self.jetty, &request, self.jetty) == 0).then(|| {
            let mut record = Record::default();
            while urma_poll_jfc(self.jfc, 1, &mut record) == 0 {
                std::thread::yield_now();
            }
            record.status
        })
    }
}

#[test]
fn each_broken_rule_is_refused() {
    for (fault, expected) in [
        ("none", Some(0)),
        ("jetty token", Some(REMOTE_ACCESS_ERROR)),
        ("segment token", Some(REMOTE_ACCESS_ERROR)),
        ("past the end", Some(REMOTE_ACCESS_ERROR)),
        ("no receive", Some(RNR_RETRIES_EXCEEDED)),
        ("peer unbound", Some(REMOTE_OPERATION_ERROR)),
        ("unbound", None),
        ("not imported", None),
    ] {
        let (mut near, mut far) = (End::new(), End::new());
        near.bind(
            &far,
            ["jetty token", "segment token"].map(|which| TOKEN + u32::from(fault == which)),
        );
        far.bind(&near, [TOKEN; 2]);
        let mut buffer = far.element();
        let receive = ReceiveRequest {
            buffer: Elements {
                first: &mut buffer,
                count: 1,
            },
            ..Default::default()
        };
        if fault != "no receive" {
            assert_eq!(urma_post_jetty_recv_wr(far.jetty, &receive, far.jetty), 0);
        }
        match fault {
            "peer unbound" => assert_eq!(urma_unbind_jetty(far.jetty), 0),
            "unbound" => assert_eq!(urma_unbind_jetty(near.jetty), 0),
            "not imported" => near.peer_segment = far.segment,
            _ => {}
        }
        let offset = if fault == "past the end" { 4089 } else { 4088 };
        assert_eq!(near.write(far.address + offset), expected, "{fault}");
        assert_eq!(urma_delete_jetty(near.jetty), libc::EPERM);
        assert_eq!(
            (urma_delete_jfc(near.jfc), urma_delete_context(near.context)),
            (REFUSED, REFUSED)
        );
    }
    assert_eq!(urma_test_misuses(), 8 * 3 + 2);
}
