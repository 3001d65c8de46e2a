//! What takes a processor's own instructions.

use std::ffi::c_long;

/// Makes a system call with no help from the C library, and returns the kernel's result. On other processors than
/// x86-64 and AArch64 it returns `None`.
///
/// # Safety
///
/// The arguments are valid for the call.
#[allow(unused_mut, unused_assignments, unused_variables)]
pub(crate) unsafe fn system_call(
    number: c_long,
    [a, b, c, d, e, f]: [c_long; 6],
) -> Option<c_long> {
    let mut result = None;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: The caller's promise. The registers are those of syscall(2).
    unsafe {
        std::arch::asm!(
            "syscall",
            inlateout("rax") number => *result.insert(0),
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: As above.
    unsafe {
        std::arch::asm!(
            "svc 0",
            in("x8") number,
            inlateout("x0") a => *result.insert(0),
            in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f,
            options(nostack),
        );
    }
    result
}

/// Defines a variadic function, which Rust cannot. It calls `$target` with its first argument and a pointer to the rest,
/// after pushing those that came in registers in front of those that came on the stack. On other processors than x86-64
/// and AArch64 it defines nothing.
macro_rules! listed {
    ($name:ident => $target:ident) => {
        #[cfg(target_arch = "x86_64")]
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            std::arch::naked_asm!(
                "pop rax",
                "push r9", "push r8", "push rcx", "push rdx", "push rsi",
                "mov rsi, rsp",
                "push rax",
                "call {}",
                "pop rcx",
                "add rsp, 40",
                "push rcx",
                "ret",
                sym $target,
            )
        }

        #[cfg(target_arch = "aarch64")]
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            std::arch::naked_asm!(
                "stp x29, x30, [sp, #-80]!",
                "str x1, [sp, #24]",
                "stp x2, x3, [sp, #32]",
                "stp x4, x5, [sp, #48]",
                "stp x6, x7, [sp, #64]",
                "add x1, sp, #24",
                "bl {}",
                "ldp x29, x30, [sp], #80",
                "ret",
                sym $target,
            )
        }
    };
}

pub(crate) use listed;
