//! The seccomp filter: a classic BPF program that picks the system calls for the supervisor. It
//! sees only a call's number and registers, so it can't read an address itself.
#![allow(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "every cast is of a small constant that libc gives a wider type"
)]

use std::mem::offset_of;

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, SECCOMP_RET_ALLOW,
    SECCOMP_RET_ERRNO, SECCOMP_RET_USER_NOTIF, seccomp_data, sock_filter,
};

/// Our own architecture's `AUDIT_ARCH_*` value from `linux/audit.h`. System calls have other
/// numbers on any other.
pub const NATIVE_ARCHITECTURE: u32 = cfg_select! {
    target_arch = "x86_64" => 0xC000_003E,
    target_arch = "aarch64" => 0xC000_00B7,
    target_arch = "riscv64" => 0xC000_00F3,
};
/// The calls of the x32 ABI are numbered from here, under the architecture of x86-64.
const FIRST_X32_CALL: u32 = 0x4000_0000;
/// Fails a call as a kernel that lacks it would, so that programs fall back to another.
const UNIMPLEMENTED: u32 = SECCOMP_RET_ERRNO | libc::ENOSYS as u32;

pub fn program() -> Vec<sock_filter> {
    let sendto_address_length = offset_of!(seccomp_data, args) + 5 * size_of::<u64>();
    [
        &[load(offset_of!(seccomp_data, arch))][..],
        &return_unless(BPF_JEQ, NATIVE_ARCHITECTURE, SECCOMP_RET_USER_NOTIF),
        &[load(offset_of!(seccomp_data, nr))],
        &return_if(BPF_JGE, FIRST_X32_CALL, UNIMPLEMENTED),
        // An io_uring connects and sends without any system call that a filter could see.
        &return_if(BPF_JEQ, libc::SYS_io_uring_setup as u32, UNIMPLEMENTED),
        &return_if(BPF_JEQ, libc::SYS_connect as u32, SECCOMP_RET_USER_NOTIF),
        &return_if(BPF_JEQ, libc::SYS_sendmsg as u32, SECCOMP_RET_USER_NOTIF),
        &return_if(BPF_JEQ, libc::SYS_sendmmsg as u32, SECCOMP_RET_USER_NOTIF),
        &return_unless(BPF_JEQ, libc::SYS_sendto as u32, SECCOMP_RET_ALLOW),
        // A plain `send` is a `sendto` with no address.
        &[load(sendto_address_length)],
        &return_if(BPF_JEQ, 0, SECCOMP_RET_ALLOW),
        &[instruction(BPF_RET, SECCOMP_RET_USER_NOTIF)],
    ]
    .concat()
}

/// Loads the 32 bits at `offset` in the call's `seccomp_data`.
fn load(offset: usize) -> sock_filter {
    instruction(BPF_LD | BPF_W | BPF_ABS, offset as u32)
}

/// Ends with `action` if `comparison` holds between what was loaded and `value`.
fn return_if(comparison: u32, value: u32, action: u32) -> [sock_filter; 2] {
    let skip_if_false = sock_filter {
        jf: 1,
        ..instruction(BPF_JMP | comparison, value)
    };
    [skip_if_false, instruction(BPF_RET, action)]
}

/// Ends with `action` unless `comparison` holds between what was loaded and `value`.
fn return_unless(comparison: u32, value: u32, action: u32) -> [sock_filter; 2] {
    let skip_if_true = sock_filter {
        jt: 1,
        ..instruction(BPF_JMP | comparison, value)
    };
    [skip_if_true, instruction(BPF_RET, action)]
}

fn instruction(code: u32, operand: u32) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt: 0,
        jf: 0,
        k: operand,
    }
}
