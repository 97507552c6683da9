//! Namespaces and signals: all of the lab's `unsafe`.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::sh;

fn unshare(flags: libc::c_int) {
    // SAFETY: the call takes no pointers.
    let result = unsafe { libc::unshare(flags) };
    assert!(
        result == 0,
        "cannot make a private namespace ({}). The lab needs root or unprivileged user namespaces; \
         `make test` arranges either",
        std::io::Error::last_os_error()
    );
}

/// Gives this thread, and all it starts, an empty network, a private `/run` and a read-only
/// `/sys`, through which a proxy could otherwise resize the real host's conntrack table.
pub fn isolate_thread() {
    unshare(libc::CLONE_NEWNS | libc::CLONE_NEWNET);
    sh(&format!(
        "mount --make-rprivate / && mount -t tmpfs lab /run && mkdir {} && \
         mount --rbind /sys /sys && mount -o remount,bind,ro /sys && ip link set lo up",
        crate::DIR
    ));
}

#[derive(Clone)]
pub struct Namespace {
    file: Arc<File>,
    ports_used: Arc<AtomicU32>,
}

impl Namespace {
    pub fn current() -> Namespace {
        Namespace::open("/proc/thread-self/ns/net")
    }

    pub fn open(path: &str) -> Namespace {
        let file = File::open(path).expect(path);
        Namespace { file: file.into(), ports_used: Arc::default() }
    }

    pub fn create() -> Namespace {
        let _home = Return(Namespace::current());
        unshare(libc::CLONE_NEWNET);
        Namespace::current()
    }

    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        let _home = Return(Namespace::current());
        self.join();
        work()
    }

    /// Ephemeral ports in a scattered order, each once before any comes again.
    pub(crate) fn next_port(&self) -> u16 {
        const COUNT: u32 = 28_229;
        32_768 + (self.ports_used.fetch_add(1, Ordering::Relaxed) % COUNT * 7_919 % COUNT) as u16
    }

    fn join(&self) {
        // SAFETY: the call takes no pointers, and the descriptor is open.
        assert_eq!(unsafe { libc::setns(self.file.as_raw_fd(), libc::CLONE_NEWNET) }, 0, "setns");
    }

    /// How `ip link set ... netns` can name it.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd())
    }
}

struct Return(Namespace);

impl Drop for Return {
    fn drop(&mut self) {
        self.0.join();
    }
}

/// Has the kernel kill the child when the thread that starts it ends, however that happens.
pub fn die_with_this_thread(command: &mut Command) {
    // SAFETY: the hook makes one system call and touches no memory or lock.
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            Ok(())
        });
    }
}

/// Makes a TUN interface in this thread's namespace. It lasts as long as the file.
pub fn open_tun(name: &str) -> File {
    let file = File::options().read(true).write(true).open("/dev/net/tun").expect("/dev/net/tun");
    let mut request = [0_u8; size_of::<libc::ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    let flags = (libc::IFF_TUN | libc::IFF_NO_PI) as u16;
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: the kernel reads and writes one `ifreq`, and `request` has that size.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
    file
}

pub fn signal(pid: u32, signal: libc::c_int) {
    // SAFETY: the call takes no pointers.
    unsafe { libc::kill(pid as libc::pid_t, signal) };
}

/// The CPU time of a process and all its threads, without its children.
pub fn cpu_time(pid: u32) -> std::time::Duration {
    let (mut clock, mut time) = (0, libc::timespec::default());
    // SAFETY: each call writes only to the one local that it is given.
    let failed = unsafe {
        libc::clock_getcpuclockid(pid as libc::pid_t, &mut clock)
            | libc::clock_gettime(clock, &mut time)
    };
    assert_eq!(failed, 0, "no process {pid}");
    std::time::Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
