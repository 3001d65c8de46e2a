//! `rdmux._native`, on which the Python files in `python/rdmux` build. `_native.pyi` has its types.

mod buffer;
mod bulk;
mod doorbell;
mod errors;
mod settings;
mod stream;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use super::bulk::{Batch, Engine};
    #[pymodule_export]
    use super::doorbell::Doorbell;
    #[pymodule_export]
    use super::settings::Settings;
    #[pymodule_export]
    use super::stream::Stream;
}
