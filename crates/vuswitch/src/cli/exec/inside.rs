//! The process that enters the new namespaces, and becomes the command.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow};
use rustix::fs::fcntl_getfl;
use rustix::mount::mount_bind;
use rustix::process::{Signal, getegid, geteuid, set_parent_process_death_signal};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use vuswitch_gateway::take_lease;
use vuswitch_host_ports::{InterfaceName, TapRequest, add_address, add_default_route, make_tap};
use vuswitch_port_runtime::send_message;

/// The C library would ask these, which know the host's names and not the guests'.
const HOST_RESOLVERS: [&str; 3] =
    ["/run/systemd/resolve/io.systemd.Resolve", "/run/nscd/socket", "/var/run/nscd/socket"];

/// Returns only if the command cannot be run: with why, and the status that a shell would give.
pub fn run(socket: RawFd, command: &[OsString]) -> Result<(anyhow::Error, u8)> {
    // SAFETY: the process outside has left this descriptor open for this one, and nothing else here has it.
    let socket = unsafe { UnixStream::from_raw_fd(socket) };
    fcntl_getfl(&socket).context("--child is for vuswitch itself")?;
    let mut outside = BufReader::new(socket);
    let mut line = String::new();
    outside.read_line(&mut line)?;
    let request: TapRequest = serde_json::from_str(&line)?;

    enter_namespaces().context(
        "cannot make a user namespace; see the sysctls user.max_user_namespaces, kernel.unprivileged_userns_clone and \
         kernel.apparmor_restrict_unprivileged_userns",
    )?;
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let device = make_tap(File::open("/proc/self/ns/net")?.as_fd(), &request)?;
    "lo".parse::<InterfaceName>().map_err(|error| anyhow!(error))?.bring_up()?;
    send_message(outside.get_ref(), [&[0], &[]], &[device.as_fd()])?;
    drop(device);
    let mut has_gateway = [0];
    if outside.read_exact(&mut has_gateway).is_err() {
        // The process outside says why.
        std::process::exit(0);
    }
    drop(outside);
    if has_gateway != [0] {
        use_gateway(&request)?;
    }
    adopt_ssh_config()?;
    let error = Command::new(&command[0]).args(&command[1..]).exec();
    let status = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
    Ok((anyhow!(error).context(format!("cannot run {:?}", command[0])), status))
}

/// The user stays who they are, so that programs find their files.
fn enter_namespaces() -> io::Result<()> {
    let user = geteuid().as_raw();
    let group = getegid().as_raw();
    // SAFETY: the table of descriptors stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNET | UnshareFlags::NEWNS) }?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    // These are conveniences, and a container may have /proc/sys read-only.
    let _ = fs::write("/proc/sys/net/ipv4/ping_group_range", format!("{group} {group}"));
    let _ = fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
    let _ = fs::write("/proc/sys/net/ipv6/conf/default/accept_dad", "0");
    Ok(())
}

fn use_gateway(request: &TapRequest) -> Result<()> {
    let name: InterfaceName = request.name.parse().map_err(|error| anyhow!("{error}"))?;
    add_default_route(&name, None)?;
    let lease = take_lease(request.mac.unwrap_or_default())?;
    add_address(&name, lease.address, lease.prefix_len)?;
    add_default_route(&name, Some(lease.router))?;
    use_name_server(lease.name_server)
}

/// Has the command see a file of its user's in the place of the host's.
fn replace(path: &Path, contents: &[u8]) -> Result<()> {
    let mut file = tempfile::NamedTempFile::new().context("cannot make a temporary file; check TMPDIR")?;
    file.write_all(contents)?;
    file.as_file().set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
    mount_bind(file.path(), path)
        .with_context(|| format!("cannot give the command its own {path:?}; see that the host has that file"))
}

/// Root's files seem to be nobody's here, and OpenSSH refuses to include such a file.
fn adopt_ssh_config() -> Result<()> {
    let drop_ins = fs::read_dir("/etc/ssh/ssh_config.d").into_iter().flatten().flatten().map(|entry| entry.path());
    let included = drop_ins.chain([PathBuf::from("/etc/crypto-policies/back-ends/openssh.config")]);
    let mut readable = included.filter_map(|path| Some((fs::read(&path).ok()?, path)));
    readable.try_for_each(|(contents, path)| replace(&path, &contents))
}

fn use_name_server(server: Ipv4Addr) -> Result<()> {
    replace(Path::new("/etc/resolv.conf"), format!("nameserver {server}\nsearch internal\n").as_bytes())?;
    for socket in HOST_RESOLVERS {
        // Most hosts have none of them.
        let _ = mount_bind("/dev/null", socket);
    }
    Ok(())
}
