//! Reading a file through a map, which saves the kernel's copy, with no SIGBUS on a cut file.

use std::fs::File;

use memmap2::Mmap;

pub struct Mapped(Mmap);

impl Mapped {
    /// `None` where the file cannot be mapped, as under a limit on address space.
    pub fn new(file: &File) -> Option<Self> {
        // SAFETY: the map is only read, and `get` checks each range against the file as it is.
        unsafe { Mmap::map(file) }.ok().map(Self)
    }

    /// The bytes, once the kernel has loaded them. On `None`, a plain read tells what is wrong.
    pub fn get(&self, offset: u64, length: usize) -> Option<&[u8]> {
        let start = usize::try_from(offset).ok()?;
        let bytes = self.0.get(start..start.checked_add(length)?)?;
        self.load(start, length).then_some(bytes)
    }

    /// Where touching a page would kill the process, this call fails instead.
    #[cfg(target_os = "linux")]
    fn load(&self, start: usize, length: usize) -> bool {
        let advice = memmap2::Advice::PopulateRead;
        self.0.advise_range(advice, start, length).is_ok()
    }

    #[cfg(not(target_os = "linux"))]
    fn load(&self, _start: usize, _length: usize) -> bool {
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{env, fs, process};

    #[test]
    fn a_file_that_was_cut_after_mapping_gives_none() {
        let path = env::temp_dir().join(format!("shardpipe-mapped-{}", process::id()));
        fs::write(&path, vec![7; 1 << 20]).unwrap();
        let file = File::options().read(true).write(true).open(&path).unwrap();
        fs::remove_file(&path).unwrap();
        let mapped = Mapped::new(&file).unwrap();
        assert!(mapped.get(5, 3).is_none_or(|bytes| bytes == [7; 3]));
        assert!(mapped.get(1, 1 << 20).is_none());
        file.set_len(1 << 19).unwrap();
        assert!(mapped.get(0, 1 << 20).is_none());
    }
}
