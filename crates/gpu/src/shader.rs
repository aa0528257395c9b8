//! A shader is a few WGSL files and the constants and code that fit them to a model's shapes.

use std::fmt::Write;

/// The files' texts, with their names.
macro_rules! files {
    ($($name:literal),*) => {
        vec![$(($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/shaders/", $name, ".wgsl")))),*]
    };
}
pub(crate) use files;

type Files = Vec<(&'static str, &'static str)>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Shader {
    /// The last has the entry point.
    files: Files,
    generated: String,
}

pub trait Literal {
    fn in_wgsl(&self) -> String;
}

impl Literal for usize {
    fn in_wgsl(&self) -> String {
        format!("{self}u")
    }
}

impl Literal for bool {
    fn in_wgsl(&self) -> String {
        self.to_string()
    }
}

impl Literal for f32 {
    fn in_wgsl(&self) -> String {
        format!("{self:e}f")
    }
}

impl Literal for [u32; 4] {
    fn in_wgsl(&self) -> String {
        format!("vec4({})", self.map(|word| format!("{word}u")).join(", "))
    }
}

impl Shader {
    pub fn new(files: Files) -> Self {
        Self { files: files!("common"), generated: String::new() }.and(files)
    }

    pub fn and(mut self, files: Files) -> Self {
        self.files.extend(files);
        self
    }

    pub fn with(mut self, name: &str, value: impl Literal) -> Self {
        writeln!(self.generated, "const {name} = {};", value.in_wgsl()).expect("a string takes any text");
        self
    }

    pub fn with_function(mut self, function: &str) -> Self {
        writeln!(self.generated, "{function}").expect("a string takes any text");
        self
    }

    pub fn file_names(&self) -> impl DoubleEndedIterator<Item = &'static str> {
        self.files.iter().map(|file| file.0)
    }

    pub fn name(&self) -> &'static str {
        self.file_names().next_back().expect("it has files")
    }

    pub fn source(&self) -> String {
        let extensions = if self.name() == "cooperative" { "enable f16, wgpu_cooperative_matrix;\n" } else { "" };
        [extensions, &self.generated].into_iter().chain(self.files.iter().map(|file| file.1)).collect()
    }
}
