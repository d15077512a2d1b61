//! Prost's codec, with limits on the entries in a request's lists and on its size apart from images. Two
//! bytes on the wire can decode to 150, so a limit on the message's size alone would let one request take a
//! gigabyte.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::LazyLock;

use prost::bytes::Buf;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use prost::{Message, Name};
use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{FieldDescriptorProto, FileDescriptorSet};
use tonic::Status;
use tonic::codec::{BufferSettings, Codec, DecodeBuf, Decoder};
use tonic_prost::{ProstDecoder, ProstEncoder};

/// The most strings and messages in all the lists of one request.
const MAX_ENTRIES: usize = 65_536;
/// The most bytes of a request, apart from its images.
pub const MAX_TEXT_BYTES: usize = 8 << 20;

/// The fields of each public message, by the message's full name as it appears in a field's type.
static FIELDS: LazyLock<HashMap<String, Vec<FieldDescriptorProto>>> = LazyLock::new(|| {
    let files = FileDescriptorSet::decode(crate::v1::DESCRIPTORS).unwrap_or_default().file;
    let ours = files.into_iter().filter(|file| file.package() == "baton.v1");
    let messages = ours.flat_map(|file| file.message_type);
    messages.map(|message| (format!(".baton.v1.{}", message.name()), message.field)).collect()
});

#[derive(Default)]
pub(crate) struct BoundedCodec<T, U>(PhantomData<(T, U)>);

impl<T: Message + Send + 'static, U: Name + Default + Send + 'static> Codec for BoundedCodec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = BoundedDecoder<U>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(BufferSettings::default())
    }

    fn decoder(&mut self) -> Self::Decoder {
        BoundedDecoder(ProstDecoder::new(BufferSettings::default()))
    }
}

pub(crate) struct BoundedDecoder<U>(ProstDecoder<U>);

impl<U: Name + Default> Decoder for BoundedDecoder<U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        // Only requests are checked. Clients use this codec too, and a reply may be of any length.
        if U::NAME.ends_with("Request") && buffer.remaining() > 2 * MAX_ENTRIES {
            check_request(&format!(".{}", U::full_name()), buffer.chunk())?;
        }
        self.0.decode(buffer)
    }
}

fn check_request(message: &str, bytes: &[u8]) -> Result<(), Status> {
    let mut counts = Counts::default();
    if let Some(field) = field_past_limit(message, bytes, &mut counts) {
        return Err(Status::out_of_range(format!(
            "{field} takes the request past {MAX_ENTRIES} entries in all its lists, which is the limit"
        )));
    }
    let text_bytes = bytes.len() - counts.image_bytes;
    if text_bytes > MAX_TEXT_BYTES {
        return Err(Status::out_of_range(format!(
            "the request has {text_bytes} bytes apart from any images; the limit is {MAX_TEXT_BYTES}"
        )));
    }
    Ok(())
}

#[derive(Default)]
struct Counts {
    entries: usize,
    image_bytes: usize,
}

/// Adds a message's entries to `counts`, and returns the field at which they pass the limit. It stops at
/// malformed bytes, as prost does. The recursion ends, since no request's type contains itself.
fn field_past_limit(message: &str, mut bytes: &[u8], counts: &mut Counts) -> Option<&'static str> {
    let fields = FIELDS.get(message)?;
    while let Ok((number, wire_type)) = decode_key(&mut bytes) {
        let field = fields.iter().find(|field| field.number() as u32 == number);
        let is_allocated =
            |field: &&FieldDescriptorProto| matches!(field.r#type(), Type::Message | Type::String);
        let (Some(field), WireType::LengthDelimited) = (field.filter(is_allocated), wire_type) else {
            skip_field(wire_type, number, &mut bytes, DecodeContext::default()).ok()?;
            continue;
        };
        let length = usize::try_from(decode_varint(&mut bytes).ok()?).ok()?;
        let body = bytes.split_off(..length)?;
        if field.type_name() == ".baton.v1.Image" {
            counts.image_bytes += length;
        }
        counts.entries += usize::from(field.label() == Label::Repeated);
        if counts.entries > MAX_ENTRIES {
            return Some(field.name());
        }
        if let Some(inner) = field_past_limit(field.type_name(), body, counts) {
            return Some(inner);
        }
    }
    None
}
