//! Picks the engine for a tokenizer.json and runs batches through it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use once_cell::race::OnceBox;

use crate::added::{AddedTokens, Segment};
use crate::batch::{self, Id, Rows};
use crate::bpe::{self, ByteBpe};
use crate::error::{Error, Result, as_text};
use crate::frame::Frame;
use crate::modern::{self, Modern};
use crate::pool::Pool;
use crate::reference::{Reference, Spans};
use crate::spec::{Spec, Vocab};

/// Positions within a text are 32 bits wide, and normalization can lengthen it.
const MAX_TEXT_BYTES: usize = 1 << 30;
/// Such a text leaves working buffers that are too large to keep.
const HUGE_TEXT_BYTES: usize = 8 << 20;

pub struct Tokenizer {
    json: String,
    vocab: Arc<Vocab>,
    added: AddedTokens,
    template: Frame,
    unk_id: Option<u32>,
    engine: Engine,
    reason: String,
    /// Built on first use, with no lock that a fork could leave held.
    reference: OnceBox<Reference>,
    diverted: AtomicUsize,
}

enum Engine {
    ByteBpe(Box<ByteBpe>, Pool<bpe::Scratch>),
    Modern(Box<Modern>, Pool<modern::Scratch>),
    Reference,
}

pub struct Options {
    pub frame: Frame,
    /// Whether a special token that is spelled out in a text becomes its id.
    pub parse_special: bool,
    pub threads: usize,
}

impl Tokenizer {
    pub fn from_json(json: &str) -> Result<Self> {
        let spec = Spec::parse(json)?;
        let vocab = Arc::new(spec.vocab()?);
        let added = AddedTokens::new(&spec, &vocab)?;
        let (engine, reason) = choose_engine(&spec, &vocab, &added)?;
        let unk_id = match spec.option("unk_token").as_str() {
            Some(token) => vocab.ids.get(token).copied(),
            None => spec.table("unk_id").ok(),
        };
        let tokenizer = Self {
            json: json.to_owned(),
            template: Frame::of_post_processor(&spec.post_processor)?,
            vocab,
            added,
            unk_id,
            engine,
            reason,
            reference: OnceBox::new(),
            diverted: AtomicUsize::new(0),
        };
        if matches!(tokenizer.engine, Engine::Reference) {
            tokenizer.reference()?;
        }
        Ok(tokenizer)
    }

    pub fn json(&self) -> &str {
        &self.json
    }

    /// The name of the engine in use, and why it is that one.
    pub fn engine(&self) -> (&'static str, &str) {
        let name = match self.engine {
            Engine::ByteBpe(..) => "shardpipe",
            Engine::Modern(..) => "tokenizers-1.0",
            Engine::Reference => "tokenizers-0.23",
        };
        (name, &self.reason)
    }

    /// How many texts the 1.0 engine has had to leave to 0.23.
    pub fn diverted(&self) -> usize {
        self.diverted.load(Relaxed)
    }

    /// What the post-processor puts round a text.
    pub fn template(&self) -> &Frame {
        &self.template
    }

    /// The unknown token that the model itself names.
    pub fn unk_id(&self) -> Option<u32> {
        self.unk_id
    }

    /// One more than the highest id that encoding can give.
    pub fn id_limit(&self) -> u64 {
        let added = self.added.by_content.values().map(|(id, _)| id);
        let framing = self.template.opening.iter().chain(&self.template.suffix);
        let highest = self.vocab.ids.values().chain(added).chain(framing).max();
        highest.map_or(0, |&id| u64::from(id) + 1)
    }

    pub fn token_to_id(&self, token: &str) -> Option<u32> {
        let added = self.added.by_content.get(token).map(|(id, _)| id);
        added.or(self.vocab.ids.get(token)).copied()
    }

    pub fn special_tokens(&self) -> impl Iterator<Item = (&str, u32)> {
        (self.added.by_content.iter())
            .filter(|(_, (_, token))| token.special)
            .map(|(content, (id, _))| (content.as_str(), *id))
    }

    /// Encodes UTF-8 texts. `T` must hold every id below [`Self::id_limit`].
    pub fn encode<T: Id>(&self, texts: &[&[u8]], options: &Options) -> Result<Rows<T>> {
        let Options {
            frame,
            parse_special,
            threads,
        } = options;
        let rows = batch::run(texts, *threads, |jobs| {
            self.with_encoder(*parse_special, &mut |encode| {
                jobs.work(|index, rows| {
                    let (text, start) = (texts[index], rows.ids.len());
                    if text.len() > MAX_TEXT_BYTES {
                        return Err(Error::TooLong(text.len()));
                    }
                    rows.ids.extend(&frame.opening);
                    encode(as_text(text)?, &mut rows.ids)?;
                    let truncated = frame.close(&mut rows.ids, start);
                    rows.end_row(truncated);
                    Ok(())
                });
            });
        });
        if texts.iter().any(|text| text.len() > HUGE_TEXT_BYTES) {
            match &self.engine {
                Engine::ByteBpe(_, pool) => pool.clear(),
                Engine::Modern(_, pool) => pool.clear(),
                Engine::Reference => {}
            }
        }
        rows
    }

    pub fn spans(&self, texts: &[&[u8]], parse_special: bool) -> Result<Spans> {
        self.reference()?.spans(texts, parse_special)
    }

    pub fn decode(&self, ids: &[u32], skip_special: bool) -> Result<String> {
        self.reference()?.decode(ids, skip_special)
    }

    fn reference(&self) -> Result<&Reference> {
        (self.reference).get_or_try_init(|| Reference::new(&self.json).map(Box::new))
    }

    /// Lends `work` a function that encodes one text, backed by this thread's caches.
    fn with_encoder(&self, parse_special: bool, work: &mut dyn FnMut(Encoder)) {
        let added = &self.added.normalized;
        match &self.engine {
            Engine::ByteBpe(engine, pool) => pool.with(|scratch| {
                work(&mut |text, out| {
                    self.round_raw_tokens(text, parse_special, out, |(text, _), out| {
                        engine.encode(text, added, parse_special, scratch, out)
                    })
                })
            }),
            Engine::Modern(engine, pool) => pool.with(|scratch| {
                work(&mut |text, out| {
                    if !engine.can_encode(text) {
                        self.diverted.fetch_add(1, Relaxed);
                        return self.reference()?.encode(text, parse_special, out);
                    }
                    self.round_raw_tokens(text, parse_special, out, |stretch, out| {
                        engine.encode(stretch, added, parse_special, scratch, out)
                    })
                })
            }),
            Engine::Reference => {
                work(&mut |text, out| self.reference()?.encode(text, parse_special, out))
            }
        }
    }

    /// Emits the added tokens of the raw text, and has `encode` do each stretch between them.
    fn round_raw_tokens(
        &self,
        text: &str,
        parse_special: bool,
        out: &mut Vec<u32>,
        mut encode: impl FnMut((&str, usize), &mut Vec<u32>) -> Result<()>,
    ) -> Result<()> {
        self.added.raw.split(text, parse_special, |segment| {
            match segment {
                Segment::Text(span) => encode((&text[span.clone()], span.start), out)?,
                Segment::Token(id) => out.push(id),
            }
            Ok(())
        })
    }
}

type Encoder<'a> = &'a mut dyn FnMut(&str, &mut Vec<u32>) -> Result<()>;

fn choose_engine(spec: &Spec, vocab: &Arc<Vocab>, added: &AddedTokens) -> Result<(Engine, String)> {
    let not_ours = match ByteBpe::new(spec, vocab) {
        Ok(engine) => {
            let reason = "it is byte-level BPE with a known split pattern";
            return Ok((Engine::ByteBpe(engine.into(), Pool::new()), reason.into()));
        }
        Err(Error::Unsupported(reason)) => reason,
        Err(error) => return Err(error),
    };
    match Modern::new(spec, vocab, &added.normalized) {
        Ok(engine) => Ok((Engine::Modern(engine.into(), Pool::new()), not_ours)),
        Err(Error::Unsupported(same)) if same == not_ours => Ok((Engine::Reference, same)),
        Err(error) => Ok((Engine::Reference, format!("{not_ours}, and {error}"))),
    }
}
