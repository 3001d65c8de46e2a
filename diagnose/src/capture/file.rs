//! The records of a pcap or pcapng file.

use std::io::{self, Cursor, ErrorKind, Read};
use std::ops::ControlFlow;

use flate2::read::MultiGzDecoder;
use pcap_parser::traits::PcapReaderIterator;
use pcap_parser::{Block, LegacyPcapReader, PcapBlockOwned, PcapError, PcapNGReader};

use super::Error;

/// Several times the largest record that capture programs write.
const BUFFER: usize = 1 << 20;

/// Enough to tell a file's kind.
const SNIFF: u64 = 512;

const MAX_INTERFACES: usize = 4096;

#[derive(Debug)]
pub(super) struct Record<'a> {
    /// In nanoseconds.
    pub(super) time: u64,
    pub(super) link_type: i32,
    pub(super) interface: u32,
    pub(super) bytes: &'a [u8],
}

#[derive(Clone, Copy, Debug)]
struct Interface {
    link_type: i32,
    ticks_per_second: u64,
    offset_seconds: i64,
}

/// A reader that fills the whole buffer, as the parser expects for the file's header. It stores an error and reports
/// the end of the file, so that what came before is still analysed.
struct FullReads<'a, R>(R, &'a mut Option<io::Error>);

impl<R: Read> Read for FullReads<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() && self.1.is_none() {
            match self.0.read(&mut buffer[filled..]) {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => *self.1 = Some(error),
            }
        }
        Ok(filled)
    }
}

/// Gives each record to `take`. Returns what is wrong with the file, if it could not be read to its end.
pub(super) fn read(
    input: impl Read,
    take: impl FnMut(Record<'_>) -> ControlFlow<()>,
) -> Result<Option<String>, Error> {
    let (mut start, mut input) = sniff(input)?;
    if start.starts_with(b"\x1f\x8b") {
        (start, input) = sniff(MultiGzDecoder::new(input))?;
    }
    let mut failure = None;
    let input = FullReads(input, &mut failure);
    let bad_header = |_| Error::NotCapture("cut short or damaged in its header");
    let damage = match start.first_chunk() {
        Some(b"\n\r\r\n") => {
            read_blocks(PcapNGReader::new(BUFFER, input).map_err(bad_header)?, take)
        }
        Some([0xa1, 0xb2, ..] | [.., 0xb2, 0xa1]) => read_blocks(
            LegacyPcapReader::new(BUFFER, input).map_err(bad_header)?,
            take,
        ),
        _ => return Err(Error::NotCapture(kind_of(&start))),
    };
    Ok(failure
        .map(|error| format!("the file cannot be read to its end ({error})"))
        .or(damage.map(Into::into)))
}

/// The first bytes, and a reader that still has them.
fn sniff<'a>(mut input: impl Read + 'a) -> io::Result<(Vec<u8>, Box<dyn Read + 'a>)> {
    let mut start = Vec::new();
    if let Err(error) = input.by_ref().take(SNIFF).read_to_end(&mut start)
        && start.is_empty()
    {
        return Err(error);
    }
    Ok((start.clone(), Box::new(Cursor::new(start).chain(input))))
}

fn kind_of(start: &[u8]) -> &'static str {
    const KINDS: [(&[u8], &str); 9] = [
        (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
        (b"\xfd7zXZ", "compressed with xz"),
        (b"BZh", "compressed with bzip2"),
        (b"\x04\x22\x4d\x18", "compressed with lz4"),
        (b"PK\x03\x04", "a zip archive"),
        (b"\x7fELF", "a program"),
        (b"\x89PNG", "an image"),
        (b"%PDF", "a PDF document"),
        (b"REDIS", "a Redis snapshot"),
    ];
    match KINDS.iter().find(|(magic, _)| start.starts_with(magic)) {
        Some((_, kind)) => kind,
        None if start.is_empty() => "empty",
        None if start.get(257..262) == Some(b"ustar") => "a tar archive",
        None if start
            .iter()
            .all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace()) =>
        {
            "text"
        }
        None => "of an unknown kind",
    }
}

fn read_blocks(
    mut reader: impl PcapReaderIterator,
    mut take: impl FnMut(Record<'_>) -> ControlFlow<()>,
) -> Option<&'static str> {
    let (mut interfaces, mut is_big_endian) = (Vec::<Interface>::new(), false);
    loop {
        let (length, block) = match reader.next() {
            Ok(found) => found,
            Err(PcapError::Eof) => return None,
            Err(PcapError::Incomplete(_)) => {
                // `FullReads` never returns an error.
                let _ = reader.refill();
                continue;
            }
            Err(PcapError::UnexpectedEof) => {
                return Some("the file ends in the middle of a packet");
            }
            Err(_) => return Some("the file is damaged"),
        };
        // The interface, the time as whole seconds and as ticks, and the bytes.
        let found = match &block {
            PcapBlockOwned::Legacy(packet) => {
                Some((0, packet.ts_sec, packet.ts_usec.into(), packet.data))
            }
            PcapBlockOwned::NG(Block::EnhancedPacket(packet)) => {
                let bytes = &packet.data[..packet.data.len().min(packet.caplen as usize)];
                Some((
                    packet.if_id,
                    0,
                    u64::from(packet.ts_high) << 32 | u64::from(packet.ts_low),
                    bytes,
                ))
            }
            PcapBlockOwned::NG(Block::SimplePacket(packet)) => Some((0, 0, 0, packet.data)),
            PcapBlockOwned::LegacyHeader(header) => {
                interfaces.push(Interface {
                    // The top bits tell of a frame check sequence.
                    link_type: header.network.0 & 0xffff,
                    ticks_per_second: if header.is_nanosecond_precision() {
                        1_000_000_000
                    } else {
                        1_000_000
                    },
                    offset_seconds: 0,
                });
                None
            }
            PcapBlockOwned::NG(Block::SectionHeader(section)) => {
                (interfaces, is_big_endian) = (Vec::new(), section.big_endian());
                None
            }
            PcapBlockOwned::NG(Block::InterfaceDescription(interface))
                if interfaces.len() < MAX_INTERFACES =>
            {
                let (base, power): (u64, _) = (
                    if interface.if_tsresol < 0x80 { 10 } else { 2 },
                    interface.if_tsresol & 0x7f,
                );
                interfaces.push(Interface {
                    link_type: interface.linktype.0,
                    ticks_per_second: base.saturating_pow(power.into()),
                    // The parser takes this one field for little-endian in any section.
                    offset_seconds: if is_big_endian {
                        interface.if_tsoffset.swap_bytes()
                    } else {
                        interface.if_tsoffset
                    },
                });
                None
            }
            PcapBlockOwned::NG(_) => None,
        };
        if let Some((interface, seconds, ticks, bytes)) = found {
            let Some(known) = interfaces.get(interface as usize) else {
                return Some("the file is damaged");
            };
            let time = known.nanoseconds(seconds, ticks);
            if take(Record {
                time,
                link_type: known.link_type,
                interface,
                bytes,
            })
            .is_break()
            {
                return None;
            }
        }
        reader.consume_noshift(length);
    }
}

impl Interface {
    #[inline]
    fn nanoseconds(&self, seconds: u32, ticks: u64) -> u64 {
        let fraction = match self.ticks_per_second {
            1_000_000_000 => ticks,
            1_000_000 => ticks.saturating_mul(1000),
            other => (u128::from(ticks) * 1_000_000_000 / u128::from(other)) as u64,
        };
        let seconds = self.offset_seconds.saturating_add(seconds.into());
        fraction.saturating_add_signed(seconds.saturating_mul(1_000_000_000))
    }
}
