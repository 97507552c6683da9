//! Stands in for the part of libunwind that walks the stack.
//!
//! The static binary has neither unwind tables nor symbols, so it could print no backtrace. Once the
//! compiler sees that the walk finds no frame, it drops 150 KB of code that reads debug information.

#![expect(unsafe_code, reason = "these functions are exported under libunwind's names")]

use std::ffi::{c_int, c_void};

const END_OF_STACK: c_int = 5;

#[unsafe(no_mangle)]
extern "C" fn _Unwind_Backtrace(_visit: *const c_void, _state: *mut c_void) -> c_int {
    END_OF_STACK
}

// libunwind has these three in the same object file, which must stay out of the link. Only unwinding
// would call them, and a panic aborts instead.

#[unsafe(no_mangle)]
extern "C" fn _Unwind_GetIPInfo(_frame: *mut c_void, _is_signal: *mut c_int) -> usize {
    std::process::abort()
}

#[unsafe(no_mangle)]
extern "C" fn _Unwind_GetDataRelBase(_frame: *mut c_void) -> usize {
    std::process::abort()
}

#[unsafe(no_mangle)]
extern "C" fn _Unwind_GetTextRelBase(_frame: *mut c_void) -> usize {
    std::process::abort()
}
