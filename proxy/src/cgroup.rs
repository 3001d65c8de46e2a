//! The memory limit of this process's control group.

use std::fs;
use std::path::Path;

use procfs_core::process::MountInfo;
use procfs_core::{FromBufRead, ProcessCGroup, ProcessCGroups};

/// The lowest limit, in bytes, of the group and of those above it. With none, version 1 gives a
/// huge number. `root` is `/`, except in tests.
pub(crate) fn memory_limit(root: &Path) -> Option<u64> {
    let read = |name| fs::read(root.join("proc/self").join(name)).ok();
    let groups = ProcessCGroups::from_buf_read(&read("cgroup")?[..]).ok()?;
    let mounts = read("mountinfo")?;
    // A mount's name need not be UTF-8, and one odd line must not hide the others.
    (String::from_utf8_lossy(&mounts).lines())
        .filter_map(|line| MountInfo::from_line(line).ok())
        .flat_map(|mount| (groups.0.iter()).filter_map(move |group| limit(root, &mount, group)))
        .min()
}

fn limit(root: &Path, mount: &MountInfo, group: &ProcessCGroup) -> Option<u64> {
    // A container's mount may start at its own group, and not at the top of the hierarchy.
    let below = Path::new(&group.pathname).strip_prefix(&mount.root).ok()?;
    let top = root.join(mount.mount_point.strip_prefix("/").ok()?);
    let read = |group: &Path, name| fs::read_to_string(top.join(group).join(name)).ok();
    match mount.fs_type.as_str() {
        "cgroup2" if group.hierarchy == 0 => (below.ancestors())
            .filter_map(|group| read(group, "memory.max")?.trim().parse().ok())
            .min(),
        "cgroup" if group.controllers.iter().any(|name| name == "memory") => {
            // This figure covers the groups above, even those that the mount hides.
            let statistics = read(below, "memory.stat").unwrap_or_default();
            let inherited = (statistics.lines())
                .find_map(|line| line.strip_prefix("hierarchical_memory_limit "));
            let own = read(below, "memory.limit_in_bytes");
            inherited.or(own.as_deref())?.trim().parse().ok()
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const V1: &str = "40 36 0:36 / /cg/memory rw,relatime - cgroup cgroup rw,memory\n";
    const V2: &str = "46 36 0:42 / /cg rw,relatime shared:9 - cgroup2 cgroup2 rw\n";

    fn limit_with(groups: &str, mounts: &str, files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        let own = [
            ("proc/self/cgroup", groups),
            ("proc/self/mountinfo", mounts),
        ];
        for (name, text) in own.iter().chain(files) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        memory_limit(root.path())
    }

    #[test]
    fn in_version_2_the_lowest_limit_on_the_way_up_counts() {
        let files = [
            ("cg/pod/memory.max", "500\n"),
            ("cg/pod/box/memory.max", "900\n"),
            ("cg/pod/box/job/memory.max", "max\n"),
            ("cg/other/memory.max", "100\n"),
            ("cg/free/memory.max", "max\n"),
        ];
        let mounts = format!("not a mount\n{V2}");
        assert_eq!(limit_with("0::/pod/box/job\n", &mounts, &files), Some(500));
        assert_eq!(limit_with("0::/free\n", V2, &files), None);
        // A container with a namespace of its own
        assert_eq!(
            limit_with("0::/\n", V2, &[("cg/memory.max", "700\n")]),
            Some(700)
        );
    }

    #[test]
    fn in_version_1_the_inherited_limit_counts() {
        let files = [
            (
                "cg/memory/a/b/memory.stat",
                "rss 5\nhierarchical_memory_limit 600\n",
            ),
            (
                "cg/memory/a/b/memory.limit_in_bytes",
                "9223372036854771712\n",
            ),
            ("cg/memory/c/memory.limit_in_bytes", "100\n"),
        ];
        let groups = "4:memory:/a/b\n3:cpu,cpuacct:/c\n0::/\n";
        assert_eq!(limit_with(groups, &[V1, V2].concat(), &files), Some(600));
    }

    #[test]
    fn a_mount_may_start_at_the_group_itself() {
        let mounts = V1.replace(" / ", " /docker/1f ");
        let files = [("cg/memory/memory.limit_in_bytes", "800\n")];
        assert_eq!(
            limit_with("4:memory:/docker/1f\n", &mounts, &files),
            Some(800)
        );
        assert_eq!(limit_with("4:memory:/docker/2e\n", &mounts, &files), None);
    }
}
