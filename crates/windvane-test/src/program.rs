//! An image of the operator under test, for one whose pods run its program too.

use std::{env, fs, path::Path, process::Command};

use windvane_lab::image::ImageBuilder;

use crate::{TestCluster, cluster::expect};

const ROOTS: &str = "/etc/ssl/certs/ca-certificates.crt";

impl TestCluster {
    /// Loads the program of the crate in `folder` into the nodes, under each of `names`.
    ///
    /// `windvane build` would compile everything again. This links the library that cargo has just built
    /// into a static program, in seconds. So `src/main.rs` must use nothing but that `library`.
    #[doc(hidden)]
    pub fn load_program(&self, folder: impl AsRef<Path>, library: &str, names: &[&str]) {
        let built = expect("find the build", env::current_exe()).with_file_name("../deps");
        let is_library = |name: &str| name.starts_with(&format!("lib{library}-")) && name.ends_with(".rlib");
        // Builds with other features leave theirs here too. None that is newer can be of older sources.
        let newest = (expect("read the build", fs::read_dir(&built)).flatten())
            .filter(|file| file.file_name().to_str().is_some_and(is_library))
            .max_by_key(|file| file.metadata().and_then(|found| found.modified()).ok())
            .unwrap_or_else(|| panic!("cargo has built no library {library}"));

        let scratch = expect("make a folder", tempfile::tempdir());
        let program = scratch.path().join("program");
        let mut rustc = Command::new("rustc");
        rustc.current_dir(folder).args(["src/main.rs", "--edition=2024", "-o"]).arg(&program);
        rustc.args(["-Ctarget-feature=+crt-static", "-Cstrip=symbols"]);
        rustc.arg(format!("--extern={library}={}", newest.path().display()));
        let output = expect("run rustc", rustc.arg(format!("-Ldependency={}", built.display())).output());
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        self.load_static_binary(&program, names);
    }

    /// Loads an image with this binary as its entrypoint into the nodes, under each of `names`.
    #[doc(hidden)]
    pub fn load_static_binary(&self, program: &Path, names: &[&str]) {
        let scratch = expect("make a folder", tempfile::tempdir());
        let archive = scratch.path().join("image.tar");
        let mut image = ImageBuilder::default();
        (image.user, image.entrypoint) = ("65532:65532".into(), vec!["/operator".into()]);
        image.add_file("/operator", expect("read the program", fs::read(program)), true);
        image.add_file(ROOTS, expect("read the root certificates", fs::read(ROOTS)), false);
        expect("make the image", image.build(false).and_then(|image| image.write_archive(names, &archive)));
        expect("load the image", self.lab().load(&archive));
    }
}
