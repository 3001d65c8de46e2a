//! `rdmux analyze`

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use rdmux_diagnose::capture;
use rdmux_diagnose::page::Page;

use super::values;

#[derive(Debug, clap::Args)]
pub(super) struct Analyze {
    /// A pcap or pcapng file, which may be gzipped, or - for standard input
    capture: PathBuf,

    /// Print JSON in place of the table
    #[arg(long)]
    json: bool,

    /// Also write a page of charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Start this long after the first packet. A shorter span shows finer detail
    #[arg(long, value_name = "TIME", value_parser = values::delay)]
    from: Option<Duration>,

    /// End this long after the first packet
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    to: Option<Duration>,
}

impl Analyze {
    pub(super) fn run(self) -> Result<()> {
        let span = self.from.unwrap_or_default()..self.to.unwrap_or(Duration::MAX);
        ensure!(!span.is_empty(), "--from must come before --to");
        if let Some(path) = &self.html {
            Page::check_destination(path, &[&self.capture])?;
        }

        let failure = || format!("cannot analyse {}", self.capture.display());
        let (input, progress) = open(&self.capture).with_context(failure)?;
        let analysis = capture::analyze(progress.wrap_read(input), span);
        progress.finish_and_clear();
        let analysis = analysis.with_context(failure)?;

        let title = self
            .capture
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        let saved = (self.html.as_ref()).map_or(Ok(()), |path| analysis.page(&title).save(path));
        analysis
            .warnings()
            .iter()
            .for_each(|warning| eprintln!("warning: {warning}"));
        let mut output = BufWriter::new(io::stdout().lock());
        if self.json {
            serde_json::to_writer(&mut output, &analysis).map_err(io::Error::from)?;
            writeln!(output)?;
        } else {
            analysis.write_text(&mut output)?;
        }
        Ok(saved.and(output.flush())?)
    }
}

/// The bar shows only on a terminal.
fn open(path: &Path) -> Result<(Box<dyn Read>, ProgressBar)> {
    let (input, length): (Box<dyn Read>, _) = match path == Path::new("-") {
        true => (Box::new(io::stdin().lock()), 0),
        false => (Box::new(File::open(path)?), fs::metadata(path)?.len()),
    };
    let template = match length {
        0 => "{spinner} {bytes}",
        _ => "{bar:40} {bytes} of {total_bytes}, {eta} left",
    };
    Ok((
        input,
        ProgressBar::new(length).with_style(ProgressStyle::with_template(template)?),
    ))
}
