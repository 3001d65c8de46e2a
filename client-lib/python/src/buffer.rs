//! Borrowing the memory of a Python object.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::slice;

use pyo3::ffi;
use pyo3::prelude::*;

use crate::errors;

/// While it lives, the object can be neither freed nor resized. PyO3's own type asks for the elements' format,
/// which NumPy lacks for some types, such as bfloat16.
pub(crate) struct Buffer {
    /// It is boxed because it may point into itself.
    view: Box<ffi::Py_buffer>,
}

// SAFETY: Any thread may use the memory of a view, and the drop attaches to release it.
unsafe impl Send for Buffer {}

impl Buffer {
    pub(crate) fn borrow(object: &Bound<'_, PyAny>) -> PyResult<Self> {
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
        Ok(Self { view })
    }

    /// Borrows buffers that can all be written to at once.
    pub(crate) fn borrow_all_mut<'a, 'py: 'a>(
        py: Python<'py>,
        objects: impl IntoIterator<Item = &'a Bound<'py, PyAny>>,
    ) -> PyResult<Vec<Writable>> {
        let buffers = objects
            .into_iter()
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
            .map(|it| it.as_ref().as_ptr_range())
            .filter(|it| !it.is_empty())
            .collect();
        spans.sort_by_key(|it| it.start);
        if spans.windows(2).any(|pair| pair[0].end > pair[1].start) {
            return Err(errors::bad_buffer(
                py,
                "two of the buffers overlap. Give each key memory of its own",
            ));
        }
        Ok(buffers.into_iter().map(Writable).collect())
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        match self.view.len {
            0 => &[],
            // SAFETY: The exporter keeps this many contiguous bytes there. As with a socket's methods, the program
            // must not change them from another thread meanwhile; they are only ever copied.
            length => unsafe { slice::from_raw_parts(self.view.buf.cast(), length as usize) },
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: The view was filled, and the thread is attached.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&raw mut *self.view) });
    }
}

/// A buffer that is writable, and overlaps none that was borrowed with it.
pub(crate) struct Writable(Buffer);

impl AsMut<[u8]> for Writable {
    fn as_mut(&mut self) -> &mut [u8] {
        match self.0.view.len {
            0 => &mut [],
            // SAFETY: As for a `Buffer`, and it is writable and apart from the others.
            length => unsafe { slice::from_raw_parts_mut(self.0.view.buf.cast(), length as usize) },
        }
    }
}
