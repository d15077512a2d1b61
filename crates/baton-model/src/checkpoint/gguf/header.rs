//! The start of a GGUF file: its metadata, and its table of tensors.
//!
//! No length in the file is trusted. Values are read one by one, so memory grows only with the data that is really
//! there.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::{ModelError, files};

pub(super) const MAGIC: &[u8; 4] = b"GGUF";
/// How many of a file's first bytes are read, in turn, until they hold the whole header. The largest published headers
/// have about 15 MB.
const PREFIX_BYTES: [u64; 4] = [1 << 20, 4 << 20, 16 << 20, 64 << 20];
/// The most list entries in a header: several times the tokens, scores and merges of the largest vocabulary.
const MAX_VALUES: u64 = 1 << 22;
const MAX_DIMENSIONS: u32 = 4;
const DEFAULT_ALIGNMENT: u64 = 32;
const ARRAY: u32 = 9;

pub(crate) struct Header {
    pub(super) path: PathBuf,
    pub(super) metadata: Map<String, Value>,
    pub(super) tensors: Vec<TensorInfo>,
    /// Every tensor starts at a multiple of this.
    pub(super) alignment: u64,
    /// Where the tensors' data starts in the file.
    pub(super) data_offset: u64,
}

pub(super) struct TensorInfo {
    pub(super) name: String,
    /// As transformers orders them, with the length of a row last.
    pub(super) dimensions: Vec<u64>,
    pub(super) type_id: u32,
    /// From the header's `data_offset`.
    pub(super) offset: u64,
}

enum Problem {
    /// The bytes end within the header.
    Short,
    Corrupt(String),
    /// A kind of GGUF file that Baton does not read. The text is the rest of a sentence that starts with the file's
    /// name.
    Unsupported(String),
}

impl Header {
    /// Reads the header of the file at `path`. `first_bytes` returns the given number of the file's first bytes, or all
    /// of a shorter file.
    pub(crate) fn read(
        path: &Path,
        first_bytes: impl Fn(u64) -> Result<Vec<u8>, ModelError>,
    ) -> Result<Self, ModelError> {
        for wanted in PREFIX_BYTES {
            let start = first_bytes(wanted)?;
            if start.starts_with(files::LFS_POINTER.as_bytes()) {
                return Err(files::lfs_pointer(path));
            }
            let problem = match Self::parse(path, &start) {
                Ok(header) => return Ok(header),
                Err(Problem::Short) if start.len() as u64 == wanted => continue,
                Err(Problem::Short) => format!(
                    "is cut off or corrupt, as its {} bytes end within its header; delete it and download it again",
                    start.len()
                ),
                Err(Problem::Corrupt(cause)) => return Err(ModelError::corrupt(path, cause)),
                Err(Problem::Unsupported(problem)) => problem,
            };
            return Err(ModelError::file(path, problem));
        }
        Err(ModelError::corrupt(path, "its header does not end"))
    }

    fn parse(path: &Path, start: &[u8]) -> Result<Self, Problem> {
        let mut reader = Reader { rest: start, values_left: MAX_VALUES };
        reader.check_version()?;
        let tensor_count = reader.count()?;
        let key_count = reader.count()?;
        let mut metadata = Map::new();
        for _ in 0..key_count {
            let key = reader.name()?;
            let type_id = reader.u32()?;
            let value = if type_id == ARRAY { reader.array()? } else { reader.scalar(type_id)? };
            if metadata.insert(key.clone(), value).is_some() {
                return Err(Problem::Corrupt(format!("it repeats {key}")));
            }
        }
        let tensors = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<_, _>>()?;
        let alignment = metadata.get("general.alignment").map_or(Some(DEFAULT_ALIGNMENT), Value::as_u64);
        let Some(alignment) = alignment.filter(|alignment| alignment.is_power_of_two()) else {
            return Err(Problem::Corrupt("general.alignment is not a power of two".into()));
        };
        let data_offset = ((start.len() - reader.rest.len()) as u64).next_multiple_of(alignment);
        Ok(Self { path: path.to_owned(), metadata, tensors, alignment, data_offset })
    }
}

struct Reader<'a> {
    rest: &'a [u8],
    values_left: u64,
}

impl Reader<'_> {
    fn check_version(&mut self) -> Result<(), Problem> {
        if self.bytes()? != *MAGIC {
            return Err(Problem::Corrupt("it does not start as a GGUF file does".into()));
        }
        let problem = match self.u32()? {
            2 | 3 => return Ok(()),
            version if matches!(version.swap_bytes(), 1..=3) => {
                "is big-endian, which Baton does not support; choose the model's little-endian file"
                    .to_owned()
            }
            version => {
                format!("has GGUF version {version}, but Baton reads only 2 and 3; choose another file")
            }
        };
        Err(Problem::Unsupported(problem))
    }

    fn bytes<const COUNT: usize>(&mut self) -> Result<[u8; COUNT], Problem> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(Problem::Short)?;
        self.rest = rest;
        Ok(*bytes)
    }

    fn u32(&mut self) -> Result<u32, Problem> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, Problem> {
        self.bytes().map(u64::from_le_bytes)
    }

    /// The length of a list.
    fn count(&mut self) -> Result<u64, Problem> {
        let count = self.u64()?;
        let left = self.values_left.checked_sub(count);
        self.values_left =
            left.ok_or_else(|| Problem::Corrupt(format!("it has a list of {count} entries")))?;
        Ok(count)
    }

    fn string(&mut self) -> Result<String, Problem> {
        let length = self.u64()?.try_into().unwrap_or(usize::MAX);
        let bytes = self.rest.split_off(..length).ok_or(Problem::Short)?;
        Ok(String::from_utf8_lossy(bytes).into_owned())
    }

    /// The name of a key or a tensor. Errors quote it, so it must be short and printable.
    fn name(&mut self) -> Result<String, Problem> {
        match self.string()? {
            name if name.len() <= 1024 && !name.contains(char::is_control) => Ok(name),
            _ => Err(Problem::Corrupt("a key or a tensor has no readable name".into())),
        }
    }

    fn scalar(&mut self, type_id: u32) -> Result<Value, Problem> {
        // JSON would turn NaN into null, which counts as a key that is absent.
        let float = |value: f64| if value.is_finite() { value.into() } else { value.to_string().into() };
        Ok(match type_id {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => float(f32::from_le_bytes(self.bytes()?).into()),
            7 => (self.bytes()? != [0]).into(),
            8 => self.string()?.into(),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => float(f64::from_le_bytes(self.bytes()?)),
            _ => return Err(Problem::Corrupt(format!("its metadata has a value of type {type_id}"))),
        })
    }

    fn array(&mut self) -> Result<Value, Problem> {
        let type_id = self.u32()?;
        (0..self.count()?).map(|_| self.scalar(type_id)).collect()
    }

    fn tensor(&mut self) -> Result<TensorInfo, Problem> {
        let name = self.name()?;
        let rank = self.u32()?;
        if !(1..=MAX_DIMENSIONS).contains(&rank) {
            return Err(Problem::Corrupt(format!("{name} has {rank} dimensions")));
        }
        let mut dimensions = (0..rank).map(|_| self.u64()).collect::<Result<Vec<_>, _>>()?;
        dimensions.reverse();
        Ok(TensorInfo { name, dimensions, type_id: self.u32()?, offset: self.u64()? })
    }
}
