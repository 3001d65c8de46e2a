//! Borrowing the memory of a Python object.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::slice;

use pyo3::ffi;
use pyo3::prelude::*;

use crate::errors;

/// While it lives, the object can be neither freed nor resized. PyO3's own type asks for the elements' format,
/// which NumPy lacks for some types, such as bfloat16.
pub(crate) struct Buffer<'py> {
    /// It is boxed because it may point into itself.
    view: Box<ffi::Py_buffer>,
    _attached: Python<'py>,
}

impl<'py> Buffer<'py> {
    pub(crate) fn borrow(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let (py, mut view) = (object.py(), Box::new(MaybeUninit::uninit()));
        // SAFETY: The thread is attached, and the call fills the view unless it fails.
        let view = unsafe {
            if ffi::PyObject_GetBuffer(
                object.as_ptr(),
                view.as_mut_ptr(),
                ffi::PyBUF_ANY_CONTIGUOUS,
            ) != 0
            {
                let cause = PyErr::fetch(py).value(py).to_string();
                return Err(errors::bad_buffer(
                    py,
                    &format!(
                        "this is not a contiguous buffer ({cause}). Give bytes, a bytearray, a memoryview or a NumPy array with no gaps"
                    ),
                ));
            }
            view.assume_init()
        };
        Ok(Self {
            view,
            _attached: py,
        })
    }

    /// Borrows buffers that can all be written to at once.
    pub(crate) fn borrow_all_mut(
        py: Python<'py>,
        objects: &[Bound<'py, PyAny>],
    ) -> PyResult<Writable<'py>> {
        let buffers = objects
            .iter()
            .map(Self::borrow)
            .collect::<PyResult<Vec<_>>>()?;
        if buffers.iter().any(|it| it.view.readonly != 0) {
            return Err(errors::bad_buffer(
                py,
                "the buffer is read-only. Give one that can be written to, such as a bytearray",
            ));
        }
        let mut spans: Vec<_> = buffers
            .iter()
            .map(|it| it.bytes().as_ptr_range())
            .filter(|it| !it.is_empty())
            .collect();
        spans.sort_by_key(|it| it.start);
        if spans.windows(2).any(|pair| pair[0].end > pair[1].start) {
            return Err(errors::bad_buffer(
                py,
                "two of the buffers overlap. Give each key memory of its own",
            ));
        }
        Ok(Writable(buffers))
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        match self.view.len {
            0 => &[],
            // SAFETY: The exporter keeps this many contiguous bytes there. As with a socket's methods, the program
            // must not change them from another thread meanwhile; they are only ever copied.
            length => unsafe { slice::from_raw_parts(self.view.buf.cast(), length as usize) },
        }
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        // SAFETY: The view was filled, and cannot leave the attached thread.
        unsafe { ffi::PyBuffer_Release(&raw mut *self.view) }
    }
}

/// Buffers that are writable, and do not overlap.
pub(crate) struct Writable<'py>(Vec<Buffer<'py>>);

impl Writable<'_> {
    pub(crate) fn slices(&mut self) -> Vec<&mut [u8]> {
        let slices = self.0.iter_mut().map(|it| match it.view.len {
            0 => &mut [],
            // SAFETY: As for `Buffer::bytes`, and each is writable and apart from the others.
            length => unsafe { slice::from_raw_parts_mut(it.view.buf.cast(), length as usize) },
        });
        slices.collect()
    }
}
