//! The `bpf` system call. The numbers and layouts here are from `linux/bpf.h`.

#![allow(unsafe_code, reason = "there is no safe wrapper that loads a program without an ELF file")]

use std::{
    io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
};

use super::lookup::Key;

const MAP_CREATE: i32 = 0;
const MAP_UPDATE_ELEM: i32 = 2;
const MAP_DELETE_ELEM: i32 = 3;
const PROG_LOAD: i32 = 5;
const MAP_TYPE_PROG_ARRAY: u32 = 3;
const MAP_TYPE_LPM_TRIE: u32 = 11;
const F_NO_PREALLOC: u32 = 1;
const PROG_TYPE_SOCKET_FILTER: u32 = 1;
/// What `bpftool` shows.
const NAME: [u8; 16] = *b"rhumb_ports\0\0\0\0\0";

/// A set of keys in the kernel. It lasts for as long as this, or any program that uses it.
///
/// It is a trie, since a hash map would take the memory for its largest size at once.
#[derive(Debug)]
pub(crate) struct Map(OwnedFd);

#[repr(C)]
struct MapCreate {
    map_type: u32,
    key_size: u32,
    value_size: u32,
    max_entries: u32,
    map_flags: u32,
    unused: [u32; 2],
    name: [u8; 16],
}

#[repr(C)]
struct Element {
    map: RawFd,
    unused: u32,
    key: u64,
    value: u64,
}

#[repr(C)]
struct ProgramLoad {
    program_type: u32,
    instruction_count: u32,
    instructions: u64,
    license: u64,
    unused: [u64; 3],
    name: [u8; 16],
}

impl Map {
    pub(crate) fn new() -> io::Result<Self> {
        create_map(MAP_TYPE_LPM_TRIE, [size_of::<Key>(), 1], u32::MAX, F_NO_PREALLOC).map(Self)
    }

    pub(crate) fn insert(&self, key: &Key) -> io::Result<()> {
        // SAFETY: the key and the value have the sizes that the map was made with.
        unsafe { update(&self.0, key, &0u8) }
    }

    pub(crate) fn remove(&self, key: &Key) -> io::Result<()> {
        let request =
            Element { map: self.as_raw_fd(), unused: 0, key: key.as_ptr() as u64, value: 0 };
        // SAFETY: the key has the size that the map was made with, and outlives the call.
        unsafe { bpf(MAP_DELETE_ELEM, &request) }.map(drop)
    }
}

impl AsRawFd for Map {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// An array that holds this one program, until the array's last descriptor is closed.
pub(super) fn program_array(program: &OwnedFd) -> io::Result<OwnedFd> {
    let array = create_map(MAP_TYPE_PROG_ARRAY, [size_of::<u32>(), size_of::<RawFd>()], 1, 0)?;
    // SAFETY: the key and the value have the sizes that the map was made with.
    unsafe { update(&array, &0u32, &program.as_raw_fd()) }?;
    Ok(array)
}

/// Loads a program of the type that `xt_bpf` runs. It can read a packet, and cannot change it.
pub(crate) fn load_program(instructions: &[[u8; 8]]) -> io::Result<OwnedFd> {
    let request = ProgramLoad {
        program_type: PROG_TYPE_SOCKET_FILTER,
        instruction_count: instructions.len() as u32,
        instructions: instructions.as_ptr() as u64,
        license: c"Apache-2.0".as_ptr() as u64,
        unused: [0; 3],
        name: NAME,
    };
    // SAFETY: the instructions and the licence outlive the call, and its result is a new descriptor.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(PROG_LOAD, &request)?)) }
}

fn create_map(
    map_type: u32,
    sizes: [usize; 2],
    max_entries: u32,
    map_flags: u32,
) -> io::Result<OwnedFd> {
    let [key_size, value_size] = sizes.map(|size| size as u32);
    let request = MapCreate {
        map_type,
        key_size,
        value_size,
        max_entries,
        map_flags,
        unused: [0; 2],
        name: NAME,
    };
    // SAFETY: the request has no pointer, and its result is a new descriptor.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(MAP_CREATE, &request)?)) }
}

/// # Safety
///
/// The key and the value must be valid, and have the sizes of the map's.
unsafe fn update<K, V>(map: &OwnedFd, key: *const K, value: *const V) -> io::Result<()> {
    let request = Element { map: map.as_raw_fd(), unused: 0, key: key as u64, value: value as u64 };
    // SAFETY: the caller vouches for both pointers.
    unsafe { bpf(MAP_UPDATE_ELEM, &request) }.map(drop)
}

/// # Safety
///
/// `request` must be the start of `union bpf_attr` for this command, with no padding and only valid pointers.
unsafe fn bpf<T>(command: i32, request: &T) -> io::Result<RawFd> {
    loop {
        // SAFETY: the kernel only reads, as many bytes as it is told and what the caller has vouched for.
        let result =
            unsafe { libc::syscall(libc::SYS_bpf, command, request as *const T, size_of::<T>()) };
        if result >= 0 {
            return Ok(result as RawFd);
        }
        // The verifier gives up with EAGAIN if a signal comes.
        let error = io::Error::last_os_error();
        if !matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) {
            return Err(error);
        }
    }
}
