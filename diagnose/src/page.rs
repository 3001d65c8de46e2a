//! Tables for a terminal, and a page of charts that needs no script and no other file.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use html_escape::encode_text as escape;
use tabwriter::TabWriter;

use crate::units::{printable, show_number, show_time};

const STYLE: &str = "\
body{font:15px/1.45 system-ui,sans-serif;color:#1a202c;background:#fff;max-width:1100px;margin:2em auto;padding:0 1em}\
h1{font-size:1.5em;overflow-wrap:anywhere}h2{font-size:1.05em;margin:1.4em 0 .2em}\
section{border-left:4px solid #2b6cb0;background:#f3f7fb;padding:.1em 1em;margin:1em 0}section h2{margin-top:.8em}\
svg{width:100%;font-size:12px}svg line{stroke:#e2e8f0}svg path{fill:none;stroke-width:1.6;stroke-linejoin:round;stroke-linecap:round}\
svg .dots{stroke-width:4}.key{font-size:13px;margin:0 0 0 5%}.key span{white-space:nowrap;margin-right:1.2em}\
.scroll{overflow-x:auto}table{border-collapse:collapse;font-size:13px}\
th,td{padding:.25em .55em;text-align:right;white-space:nowrap;border-bottom:1px solid #e2e8f0}\
th:first-child,td:first-child{text-align:left}";

/// Okabe and Ito's palette, whose colours stay distinct to people with poor colour vision.
const COLOURS: [&str; 8] = [
    "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999",
];

/// The plot, and the margins to its left and above it.
const WIDTH: f64 = 900.0;
const HEIGHT: f64 = 140.0;
const LEFT: f64 = 55.0;
const TOP: f64 = 10.0;

/// An HTML page. Any text that it is given stays text.
#[derive(Debug)]
pub struct Page(String);

/// Rows of text under headings.
#[derive(Debug)]
pub struct Table(Vec<Vec<String>>);

/// Figures over time.
#[derive(Debug)]
pub struct Chart {
    /// With the unit.
    pub title: String,
    /// When the first step starts.
    pub start_seconds: f64,
    /// How long each value is for.
    pub step_seconds: f64,
    /// A line's place here chooses its colour, so it has the same in each chart.
    pub lines: Vec<Line>,
}

/// One thing's figures.
#[derive(Debug)]
pub struct Line {
    /// For the key.
    pub name: String,
    /// One for each step. `None` leaves a gap.
    pub values: Vec<Option<f64>>,
}

impl Table {
    /// The headings are parted by `|`.
    pub fn new(headings: &str) -> Self {
        Self(vec![headings.split('|').map(Into::into).collect()])
    }

    /// Adds a row.
    pub fn push(&mut self, row: Vec<String>) {
        self.0.push(row);
    }

    /// Writes it in columns.
    pub fn write(&self, output: &mut impl Write) -> io::Result<()> {
        let mut columns = TabWriter::new(output);
        for row in &self.0 {
            let cells: Vec<_> = row.iter().map(|cell| printable(cell)).collect();
            writeln!(columns, "{}", cells.join("\t"))?;
        }
        columns.flush()
    }
}

impl std::fmt::Display for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut bytes = Vec::new();
        self.write(&mut bytes).map_err(|_| std::fmt::Error)?;
        f.write_str(&String::from_utf8_lossy(&bytes))
    }
}

impl Page {
    /// Starts a page with this title.
    pub fn new(title: &str) -> Self {
        Self(format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width\">\n\
             <title>{0}</title>\n<style>{STYLE}</style>\n<h1>{0}</h1>\n",
            escape(title)
        ))
    }

    /// Adds plain text.
    pub fn paragraph(&mut self, text: &str) {
        self.0 += &format!("<p>{}</p>\n", escape(text));
    }

    /// Adds a conclusion that stands out.
    pub fn finding(&mut self, summary: &str, evidence: &[String], advice: &str) {
        let items: String = evidence
            .iter()
            .map(|line| format!("<li>{}</li>", escape(line)))
            .collect();
        self.0 += &format!(
            "<section><h2>{}</h2><ul>{items}</ul><p>{}</p></section>\n",
            escape(summary),
            escape(advice)
        );
    }

    /// Adds a table.
    pub fn table(&mut self, title: &str, table: &Table) {
        self.0 += &format!(
            "<h2>{}</h2>\n<div class=\"scroll\"><table>\n",
            escape(title)
        );
        for (number, row) in table.0.iter().enumerate() {
            let tag = if number == 0 { "th" } else { "td" };
            let cells: String = row
                .iter()
                .map(|cell| format!("<{tag}>{}</{tag}>", escape(cell)))
                .collect();
            self.0 += &format!("<tr>{cells}</tr>\n");
        }
        self.0 += "</table></div>\n";
    }

    /// Adds a chart, unless all its figures are zero.
    pub fn chart(&mut self, chart: &Chart) {
        let most = |line: &Line| line.values.iter().flatten().copied().fold(0.0, f64::max);
        let top = chart.lines.iter().map(most).fold(0.0, f64::max);
        if top <= 0.0 {
            return;
        }
        let steps = chart
            .lines
            .iter()
            .map(|line| line.values.len())
            .max()
            .unwrap_or(1) as f64;
        let (rise, duration) = (round_step(top / 4.0), steps * chart.step_seconds);
        let top = (top / rise).ceil() * rise;
        let (x, y) = (
            |part: f64| LEFT + part * WIDTH,
            |value: f64| TOP + HEIGHT * (1.0 - value / top),
        );
        let title = escape(&chart.title);
        self.0 += &format!(
            "<h2>{title}</h2>\n<svg viewBox=\"0 0 990 175\" role=\"img\"><title>{title}</title>\n"
        );

        for value in (0..=(top / rise).round() as u32).map(|n| f64::from(n) * rise) {
            let (y, right, label) = (y(value), x(1.0), show_number(value));
            self.0 += &format!(r#"<line x1="{LEFT}" x2="{right}" y1="{y:.1}" y2="{y:.1}"/>"#);
            self.0 += &format!(
                r#"<text x="{LEFT}" y="{y:.1}" dx="-6" dy="4" text-anchor="end">{label}</text>"#
            );
        }
        let stride = round_step(duration / 10.0);
        let first = (chart.start_seconds / stride).ceil() * stride - chart.start_seconds;
        for time in (0..=10)
            .map(|n| first + f64::from(n) * stride)
            .filter(|&time| time <= duration)
        {
            let (x, bottom) = (x(time / duration), y(0.0));
            let label = if chart.start_seconds > 0.0 {
                format!("+{}", show_time(time))
            } else {
                show_time(time)
            };
            self.0 += &format!(r#"<line x1="{x:.1}" x2="{x:.1}" y1="{TOP}" y2="{bottom}"/>"#);
            self.0 += &format!(
                r#"<text x="{x:.1}" y="{bottom}" dy="18" text-anchor="middle">{label}</text>"#
            );
        }

        let mut key = String::new();
        for (line, colour) in chart
            .lines
            .iter()
            .zip(COLOURS.iter().cycle())
            .filter(|(line, _)| most(line) > 0.0)
        {
            let (mut path, mut dots) = (String::new(), String::new());
            let has = |step: usize| line.values.get(step).is_some_and(Option::is_some);
            for (step, value) in line.values.iter().enumerate() {
                let Some(value) = value else { continue };
                let point = format!("{:.1} {:.1}", x((step as f64 + 0.5) / steps), y(*value));
                match (has(step.wrapping_sub(1)), has(step + 1)) {
                    (true, _) => path += &format!("L{point}"),
                    (false, true) => path += &format!("M{point}"),
                    (false, false) => dots += &format!("M{point}h0"),
                }
            }
            let name = escape(&line.name);
            self.0 += &format!(
                "\n<g stroke=\"{colour}\"><title>{name}</title><path d=\"{path}\"/><path class=\"dots\" d=\"{dots}\"/></g>"
            );
            key += &format!("<span><b style=\"color:{colour}\">━</b> {name}</span> ");
        }
        self.0 += &format!("</svg>\n<p class=\"key\">{key}</p>\n");
    }

    /// Refuses, before any long work, a file that could not be made or that is one of the `inputs`.
    pub fn check_destination(path: &Path, inputs: &[&Path]) -> io::Result<()> {
        let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
        let is_page =
            |input: &&&Path| identity(input).is_some_and(|input| Some(input) == identity(path));
        let problem = match (
            inputs.iter().find(is_page),
            std::path::absolute(path)?.parent(),
        ) {
            (Some(input), _) => format!("would overwrite {}", input.display()),
            _ if path.is_dir() => "names a folder".into(),
            (_, Some(folder)) if !folder.is_dir() => {
                format!("is in {}, which is not a folder", folder.display())
            }
            _ => return Ok(()),
        };
        Err(io::Error::other(format!(
            "--html {problem}. Name another file"
        )))
    }

    /// Writes it to a file, which an error names.
    pub fn save(&self, path: &Path) -> io::Result<()> {
        fs::write(path, &self.0)
            .map_err(|error| io::Error::other(format!("cannot write {}: {error}", path.display())))
    }

    /// The whole page.
    pub fn html(&self) -> &str {
        &self.0
    }
}

/// The first of 1, 2 and 5 times a power of ten that is at least `least`.
fn round_step(least: f64) -> f64 {
    let power = 10_f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0]
        .map(|n| n * power)
        .into_iter()
        .find(|&step| step >= least)
        .unwrap_or(10.0 * power)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text() {
        let text = "<script>\u{1b}";
        let (mut page, mut table) = (Page::new(text), Table::new(text));
        table.push(vec![text.into()]);
        page.paragraph(text);
        page.finding(text, &[text.into()], text);
        page.table(text, &table);
        let lines = vec![Line {
            name: text.into(),
            values: vec![Some(1.0), None],
        }];
        page.chart(&Chart {
            title: text.into(),
            start_seconds: 0.0,
            step_seconds: 1.0,
            lines,
        });
        assert_eq!(
            (
                page.html().matches("<script").count(),
                page.html().matches("&lt;script").count()
            ),
            (0, 13)
        );
        let mut shown = Vec::new();
        table.write(&mut shown).unwrap();
        assert!(!shown.contains(&0x1b));
    }
}
