//! Making a tap interface.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use nix::errno::Errno;

pub(crate) const DEVICE_FILE: &str = "/dev/net/tun";

/// Makes a tap that lasts until the returned file is closed, and gives its name. The kernel puts a free
/// number in the place of `%d` in `pattern`. Each write to the file arrives as one Ethernet frame.
pub(crate) fn new_tap(pattern: &str) -> io::Result<(File, String)> {
    let file = File::options().write(true).open(DEVICE_FILE)?;
    // SAFETY: the struct is plain numbers and a pointer, which may be null.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (place, letter) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(pattern.bytes()) {
        *place = letter as libc::c_char;
    }
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as libc::c_short;
    // SAFETY: this request reads and writes one `ifreq`, and follows no pointer in it.
    Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
    let letters = request.ifr_name.iter().map(|letter| letter.to_ne_bytes()[0]);
    Ok((file, letters.take_while(|&letter| letter != 0).map(char::from).collect()))
}
