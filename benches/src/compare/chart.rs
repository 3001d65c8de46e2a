//! The rates as bars in SVG: a panel for each load, scaled to its fastest route.

use std::fmt::{self, Write};

use super::arm::Arm;
use super::report::Report;

const LABELS: f64 = 230.0;
const BARS: f64 = 370.0;
const LINE: usize = 20;

pub(super) fn draw(report: &Report) -> Result<String, fmt::Error> {
    let (mut body, mut y) = (String::new(), LINE);
    let transport = report.transport.replace('&', "&amp;").replace('<', "&lt;");
    writeln!(
        body,
        r#"<text x="10" y="{y}">Requests a second, median and range. {transport}</text>"#
    )?;
    for section in &report.loads {
        y += 2 * LINE;
        writeln!(
            body,
            r#"<text x="10" y="{y}" font-weight="bold">{}</text>"#,
            section.load
        )?;
        let most = section
            .routes
            .iter()
            .map(|row| row.requests_per_second.most)
            .fold(1.0, f64::max);
        let direct = section.rate_of(Arm::Direct);
        for row in &section.routes {
            y += LINE;
            let rate = row.requests_per_second;
            let [median, least, most] =
                [rate.median, rate.least, rate.most].map(|value| value / most * BARS);
            let colour = if row.route.starts_with("rdmux") {
                "#2b6cb0"
            } else {
                "#a0aec0"
            };
            writeln!(
                body,
                r#"<g transform="translate({LABELS} {y})"><text x="-8" text-anchor="end">{}</text>"#,
                row.route
            )?;
            writeln!(
                body,
                r#"<rect y="-12" width="{median:.1}" height="15" fill="{colour}"/>"#
            )?;
            writeln!(
                body,
                r#"<path d="M{least:.1} -4.5H{most:.1}" stroke="black"/>"#
            )?;
            let ratio = direct.map_or_else(String::new, |direct| {
                format!(" ({:.2}× direct)", rate.median / direct)
            });
            writeln!(
                body,
                r#"<text x="{:.1}">{:.0}{ratio}</text></g>"#,
                most + 6.0,
                rate.median
            )?;
        }
    }
    Ok(format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"760\" height=\"{}\" font-family=\"sans-serif\" font-size=\"13\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{body}</svg>\n",
        y + LINE
    ))
}
