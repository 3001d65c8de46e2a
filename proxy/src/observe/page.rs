//! Building a page in Prometheus's text format, one family after another.

use prometheus::TextEncoder;
use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};
use rdmux_engine::Histogram;

type Labels<'a> = &'a [(&'a str, &'a str)];

#[derive(Debug, Default)]
pub(super) struct Page(Vec<MetricFamily>);

impl Page {
    pub(super) fn counter(&mut self, name: &str, help: &str) -> &mut Self {
        self.family(name, help, MetricType::COUNTER)
    }

    pub(super) fn gauge(&mut self, name: &str, help: &str) -> &mut Self {
        self.family(name, help, MetricType::GAUGE)
    }

    pub(super) fn histogram(&mut self, name: &str, help: &str) -> &mut Self {
        self.family(name, help, MetricType::HISTOGRAM)
    }

    /// Leaves out the families that have no sample.
    pub(super) fn into_text(mut self) -> String {
        self.0.retain(|family| !family.get_metric().is_empty());
        (TextEncoder::new().encode_to_string(&self.0))
            .expect("every family has a name and a sample")
    }

    /// Starts the family that the next samples belong to.
    fn family(&mut self, name: &str, help: &str, kind: MetricType) -> &mut Self {
        let mut family = MetricFamily::default();
        family.set_name(format!("rdmux_{name}"));
        family.set_help(help.into());
        family.set_field_type(kind);
        self.0.push(family);
        self
    }

    pub(super) fn add(&mut self, labels: Labels<'_>, value: f64) {
        // The family's type picks which of the two is printed.
        let (mut counter, mut gauge) = (proto::Counter::default(), proto::Gauge::default());
        counter.set_value(value);
        gauge.set_value(value);
        let mut metric = Metric::default();
        metric.set_counter(counter);
        metric.set_gauge(gauge);
        self.push(labels, metric);
    }

    /// Merges the workers' histograms. The bounds are 2 to the `powers`, over `divisor`.
    pub(super) fn add_histogram<'a>(
        &mut self,
        labels: Labels<'_>,
        parts: impl Iterator<Item = &'a Histogram> + Clone,
        powers: impl Iterator<Item = usize>,
        divisor: f64,
    ) {
        let up_to = |end: usize| parts.clone().flat_map(|h| h.buckets.iter().take(end)).sum();
        let bucket = |power: usize| {
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound((1_u64 << power) as f64 / divisor);
            bucket.set_cumulative_count(up_to(power + 1));
            bucket
        };
        let mut histogram = proto::Histogram::default();
        histogram.set_bucket(powers.map(bucket).collect());
        histogram.set_sample_count(up_to(usize::MAX));
        histogram.set_sample_sum(parts.clone().map(|h| h.sum).sum::<u64>() as f64 / divisor);
        let mut metric = Metric::default();
        metric.set_histogram(histogram);
        self.push(labels, metric);
    }

    fn push(&mut self, labels: Labels<'_>, mut metric: Metric) {
        let pair = |&(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.into());
            pair
        };
        metric.set_label(labels.iter().map(pair).collect());
        if let Some(family) = self.0.last_mut() {
            family.mut_metric().push(metric);
        }
    }
}
