//! Turns a [`View`] into Landlock rules.
//!
//! A Landlock rule can only allow. To hide a path inside a readable folder, the folder itself gets
//! no rule for reading files, and each of its other entries gets one.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use landlock::{
    ABI, Access, AccessFs, BitFlags, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, make_bitflags,
};

use crate::view::{View, entries};

/// Whether the kernel has Landlock, and any container around us lets us call it.
pub(crate) fn is_available() -> bool {
    const ASK_VERSION: libc::c_uint = 1;
    // SAFETY: with this flag the call reads no memory, and returns a number and no descriptor.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0_usize, 0_usize, ASK_VERSION) > 0 }
}

/// The rules that all sessions share.
pub(crate) struct Rules {
    /// Folders whose entries may be listed, which importing needs.
    listable: BTreeSet<PathBuf>,
    /// Files that may be read, and folders below which every file may be read.
    readable: BTreeSet<PathBuf>,
}

impl Rules {
    pub(crate) fn new(view: &View) -> Self {
        let mut readable = BTreeSet::new();
        let mut expanded_folders = BTreeSet::new();
        let mut unvisited: Vec<PathBuf> = view.roots.iter().cloned().collect();
        while let Some(path) = unvisited.pop() {
            if is_hidden(view, &path) {
                continue;
            }
            let contains_hidden = view.hidden.iter().any(|hidden| hidden.starts_with(&path));
            if !contains_hidden {
                readable.insert(path);
            } else if expanded_folders.insert(path.clone()) {
                // Links are skipped. A link's target is readable only if the view shows the target.
                unvisited.extend(entries(&path).filter(|entry| !entry.is_symlink()));
            }
        }

        let listable = view.roots.iter().filter(|root| root.is_dir()).cloned().collect();
        Self { listable, readable }
    }

    /// The ruleset for one session, which may also read and write below `scratch`.
    pub(crate) fn ruleset(&self, scratch: &Path) -> Result<OwnedFd> {
        let read_and_write = make_bitflags!(AccessFs::{
            ReadFile | ReadDir | WriteFile | Truncate | MakeReg | MakeDir | RemoveFile | RemoveDir
        });

        let mut ruleset =
            Ruleset::default().handle_access(AccessFs::from_all(ABI::V5))?.create()?;
        for folder in &self.listable {
            allow(&mut ruleset, folder, AccessFs::ReadDir.into())?;
        }
        for path in &self.readable {
            allow(&mut ruleset, path, AccessFs::ReadFile.into())?;
        }
        allow(&mut ruleset, Path::new("/dev/null"), AccessFs::WriteFile.into())?;
        allow(&mut ruleset, scratch, read_and_write)?;

        Option::<OwnedFd>::from(ruleset).context("this kernel has no Landlock")
    }
}

/// Whether `path` is a hidden path or lies inside one. The innermost rule wins: a root that lies
/// inside a hidden folder, such as a virtual environment, stays readable.
fn is_hidden(view: &View, path: &Path) -> bool {
    view.hidden.iter().any(|hidden| {
        let is_shown_again =
            || view.roots.iter().any(|root| path.starts_with(root) && root.starts_with(hidden));
        path == hidden || (path.starts_with(hidden) && !is_shown_again())
    })
}

fn allow(ruleset: &mut RulesetCreated, path: &Path, access: BitFlags<AccessFs>) -> Result<()> {
    // The path may be gone, if a package was uninstalled after the rules were listed.
    if let Ok(descriptor) = PathFd::new(path) {
        ruleset.add_rule(PathBeneath::new(descriptor, access))?;
    }
    Ok(())
}
