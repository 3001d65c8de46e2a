use rdmux_protocol::command::Behaviour::{self, *};
use rdmux_protocol::resp::encode_inline;

#[test]
fn commands_are_classified_by_name_and_position() {
    for (line, expected) in [
        ("gEt k", Read),
        ("SET k v", Write),
        ("JSON.GET k", Unknown),
        ("client", Read),
        ("Client SetName x", SetName),
        ("CLIENT MAINT_NOTIFICATIONS ON", UnknownClient),
        ("DEBUG protocol push", Pin),
        ("SCRIPT KILL", Urgent),
        ("Host: example", Http),
        ("XREAD COUNT 1 STREAMS BLOCK 0", Read),
        ("XREAD COUNT 1 BLOCK 0 STREAMS s $", Block),
        ("XREADGROUP GROUP BLOCK BLOCK NOACK STREAMS s >", Write),
        ("XREADGROUP GROUP STREAMS c BLOCK 0 STREAMS s >", Block),
        ("XREAD NEWOPTION STREAMS s 0", Block),
        ("BLMOVEM a b LEFT LEFT 0", Block),
        ("HIMPORT PREPARE row name", Pin),
        ("client|setname x", Unknown),
        (r#""select\x007" 5"#, Pin),
        (r#"SCRIPT "debug\x007" yes"#, Pin),
        (r#"GET "k\x00""#, Read),
    ] {
        let mut request = Vec::new();
        encode_inline(line.as_bytes(), &mut request).unwrap();
        assert_eq!(Behaviour::of(&request), expected, "{line}");
    }
}

#[test]
fn a_name_that_is_cut_short_could_be_any() {
    for start in [&b"*2\r\n$9000000\r\nsel"[..], b"*3\r\n$6\r\nclient\r\n$9"] {
        assert_eq!(Behaviour::of(start), Pin);
    }
}
