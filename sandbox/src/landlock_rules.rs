//! A view of the files as Landlock rules.
//!
//! Landlock can only allow. To keep a path hidden inside a readable folder, the folder's other
//! entries are allowed one by one in its place.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use landlock::{
    ABI, Access, AccessFs, BitFlags, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr,
    make_bitflags,
};

use crate::filesystem::{View, entries};

/// Whether the kernel has Landlock, and a container lets us call it.
pub(crate) fn is_available() -> bool {
    const ASK_VERSION: libc::c_uint = 1;
    // SAFETY: with this flag the call reads no memory, and returns a number and no descriptor.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0_usize, 0_usize, ASK_VERSION) > 0 }
}

pub(crate) struct Rules {
    /// Folders whose names may be listed, which importing needs.
    listable: BTreeSet<PathBuf>,
    readable: BTreeSet<PathBuf>,
}

impl Rules {
    pub(crate) fn new(view: View) -> Self {
        let View { roots, hidden, .. } = view;
        let (mut readable, mut opened) = (BTreeSet::new(), BTreeSet::new());
        let mut pending: Vec<PathBuf> = roots.iter().cloned().collect();
        while let Some(path) = pending.pop() {
            // An environment may lie inside a hidden folder; only its own hidden parts count.
            let is_hidden = hidden.iter().any(|hidden| {
                let needed = |root: &PathBuf| path.starts_with(root) && root.starts_with(hidden);
                path == *hidden || (path.starts_with(hidden) && !roots.iter().any(needed))
            });
            if is_hidden {
                continue;
            }
            if !hidden.iter().any(|hidden| hidden.starts_with(&path)) {
                readable.insert(path);
            } else if opened.insert(path.clone()) {
                // Links are not followed: what they lead to is allowed in its own right, or not.
                pending.extend(entries(&path).filter(|entry| !entry.is_symlink()));
            }
        }
        Self { listable: roots.into_iter().filter(|root| root.is_dir()).collect(), readable }
    }

    /// The rules of a session that may write below `scratch`.
    pub(crate) fn ruleset(&self, scratch: &Path) -> Result<OwnedFd> {
        let writing = make_bitflags!(AccessFs::{
            ReadFile | ReadDir | WriteFile | Truncate | MakeReg | MakeDir | RemoveFile | RemoveDir
        });
        let mut rules = Ruleset::default().handle_access(AccessFs::from_all(ABI::V5))?.create()?;
        let mut allow = |path: &Path, access: BitFlags<AccessFs>| -> Result<()> {
            // A package may have been uninstalled since the list was made.
            if let Ok(path) = PathFd::new(path) {
                (&mut rules).add_rule(PathBeneath::new(path, access))?;
            }
            Ok(())
        };
        self.listable.iter().try_for_each(|path| allow(path, AccessFs::ReadDir.into()))?;
        self.readable.iter().try_for_each(|path| allow(path, AccessFs::ReadFile.into()))?;
        allow(Path::new("/dev/null"), AccessFs::WriteFile.into())?;
        allow(scratch, writing)?;
        Option::<OwnedFd>::from(rules).context("this kernel has no Landlock")
    }
}
