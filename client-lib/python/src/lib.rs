//! `rdmux._native`, on which the Python files in `python/rdmux` build. `_native.pyi` has its types.

mod buffer;
mod errors;
mod pool;
mod settings;
mod stream;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use super::pool::Pool;
    #[pymodule_export]
    use super::settings::Settings;
    #[pymodule_export]
    use super::stream::Stream;
}
