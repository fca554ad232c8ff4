//! A column chunk is refused, or gives as many rows as the footer says, within the limit.

#![no_main]

use shardpipe_core::parquet::{Column, Texts};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [rows, is_nullable, chunk @ ..] = input else {
        return;
    };
    let column = Column {
        rows: usize::from(*rows),
        is_nullable: is_nullable % 2 == 1,
        most_bytes: 1 << 16,
    };
    if let Some(texts) = Texts::decode(chunk, &column) {
        let strings = texts.strings(0, usize::MAX);
        assert_eq!(strings.is_valid.len(), column.rows);
        assert!(column.is_nullable || !strings.is_valid.contains(&false));
        assert!(strings.bytes.len() <= column.most_bytes);
    }
});
