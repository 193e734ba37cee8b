stages:
  demo:
    cmd: python -m stages.demo
    deps:
    - stages/demo.py
    - tokloom/core/wording.py
    - tokloom/demo_texts
    - tokloom/pipeline/demo.py
    - tokloom/store/arrays.py
    - tokloom/store/manifest.py
    - tokloom/store/store.py
    outs:
    - data/demo
  validate:
    cmd: python -m stages.validate
    deps:
    - stages/validate.py
    - tokloom/core/dvc_file.py
    - tokloom/core/settings.py
    - tokloom/core/wording.py
    - tokloom/dataset/meta.py
    - tokloom/dataset/vocabulary.py
    - tokloom/files/columnar.py
    - tokloom/files/encodings.py
    - tokloom/files/images.py
    - tokloom/files/places.py
    - tokloom/files/streams.py
    - tokloom/pipeline/tokenise.py
    - tokloom/pipeline/validate.py
    - tokloom/pipeline/vbpe.py
    - tokloom/runner/workers.py
    - tokloom/store/arrays.py
    - tokloom/store/ledger.py
    - tokloom/store/manifest.py
    - tokloom/store/record.py
    - tokloom/store/store.py
    - tokloom/store/tables.py
    - tokloom/text/chat.py
    - tokloom/text/document_shard.py
    - tokloom/text/documents.py
    - tokloom/text/engines.py
    - tokloom/text/long_texts.py
    - tokloom/text/official.py
    - tokloom/text/resolve.py
    - tokloom/text/shard.py
    - tokloom/text/template.py
    - tokloom/text/tiktokens.py
    - tokloom/text/tokenizer.py
    - tokloom/vbpe/being_file.py
    - tokloom/vbpe/kernels.py
    - tokloom/vbpe/learn.py
    - tokloom/vbpe/meta.py
    - tokloom/vbpe/model.py
    - tokloom/vbpe/shards.py
    - tokloom/vision/checkpoint.py
    - tokloom/vision/codebook.py
    - tokloom/vision/encoders.py
    - tokloom/vision/encoding.py
    - tokloom/vision/families/chameleon.py
    - tokloom/vision/families/family.py
    - tokloom/vision/families/llava.py
    - tokloom/vision/families/plain.py
    - tokloom/vision/families/qwen.py
    - tokloom/vision/families/smolvlm.py
    - tokloom/vision/families/table.py
    - tokloom/vision/meta.py
    - tokloom/vision/pixels.py
    - tokloom/vision/sampling.py
    - tokloom/vision/shards.py
    - tokloom/vision/towers.py
    - models
    params:
    - params.yaml: null
    outs:
    - intermediate/validate
  sample:
    cmd: python -m stages.sample
    deps:
    - stages/sample.py
    - tokloom/core/settings.py
    - tokloom/core/wording.py
    - tokloom/curation/buckets.py
    - tokloom/curation/decoding.py
    - tokloom/curation/duplicates.py
    - tokloom/curation/hashes.py
    - tokloom/curation/images.py
    - tokloom/curation/meta.py
    - tokloom/curation/sampling.py
    - tokloom/curation/splits.py
    - tokloom/curation/survey.py
    - tokloom/curation/writing.py
    - tokloom/files/columnar.py
    - tokloom/files/encodings.py
    - tokloom/files/images.py
    - tokloom/files/places.py
    - tokloom/files/streams.py
    - tokloom/pipeline/sample.py
    - tokloom/runner/boundaries.py
    - tokloom/runner/workers.py
    - tokloom/sources/account.py
    - tokloom/sources/advice.py
    - tokloom/sources/columns.py
    - tokloom/sources/containers.py
    - tokloom/sources/conversations.py
    - tokloom/sources/delimited.py
    - tokloom/sources/detect.py
    - tokloom/sources/features.py
    - tokloom/sources/fields.py
    - tokloom/sources/folders.py
    - tokloom/sources/formats.py
    - tokloom/sources/image_fields.py
    - tokloom/sources/image_folder.py
    - tokloom/sources/jsons.py
    - tokloom/sources/keys.py
    - tokloom/sources/layout.py
    - tokloom/sources/listing.py
    - tokloom/sources/mapping.py
    - tokloom/sources/markers.py
    - tokloom/sources/origins.py
    - tokloom/sources/outputs.py
    - tokloom/sources/parts.py
    - tokloom/sources/pictures.py
    - tokloom/sources/piece.py
    - tokloom/sources/plain.py
    - tokloom/sources/probe.py
    - tokloom/sources/records.py
    - tokloom/sources/selection.py
    - tokloom/sources/source.py
    - tokloom/sources/speakers.py
    - tokloom/sources/splits.py
    - tokloom/sources/stops.py
    - tokloom/sources/tools.py
    - tokloom/sources/turns.py
    - tokloom/sources/unused.py
    - tokloom/store/arrays.py
    - tokloom/store/kept.py
    - tokloom/store/ledger.py
    - tokloom/store/manifest.py
    - tokloom/store/record.py
    - tokloom/store/store.py
    - tokloom/store/tables.py
    - intermediate/validate/sample.json
    - ${data}
    params:
    - source
    - sample_size
    - seed
    - sample
    outs:
    - intermediate/sample
  tokenise:
    cmd: python -m stages.tokenise
    deps:
    - stages/tokenise.py
    - tokloom/core/settings.py
    - tokloom/core/wording.py
    - tokloom/dataset/meta.py
    - tokloom/dataset/vocabulary.py
    - tokloom/files/images.py
    - tokloom/pipeline/tokenise.py
    - tokloom/runner/workers.py
    - tokloom/store/arrays.py
    - tokloom/store/ledger.py
    - tokloom/store/manifest.py
    - tokloom/store/record.py
    - tokloom/store/store.py
    - tokloom/store/tables.py
    - tokloom/text/chat.py
    - tokloom/text/document_shard.py
    - tokloom/text/documents.py
    - tokloom/text/engines.py
    - tokloom/text/long_texts.py
    - tokloom/text/official.py
    - tokloom/text/resolve.py
    - tokloom/text/shard.py
    - tokloom/text/template.py
    - tokloom/text/tiktokens.py
    - tokloom/text/tokenizer.py
    - tokloom/vision/encoding.py
    - tokloom/vision/families/chameleon.py
    - tokloom/vision/families/family.py
    - tokloom/vision/families/llava.py
    - tokloom/vision/families/plain.py
    - tokloom/vision/families/qwen.py
    - tokloom/vision/families/smolvlm.py
    - tokloom/vision/families/table.py
    - tokloom/vision/pixels.py
    - intermediate/validate/tokenise.json
    - intermediate/sample/records
    params:
    - text_max_len
    - tokenise
    outs:
    - intermediate/tokenise
  encode:
    cmd: python -m stages.encode
    deps:
    - stages/encode.py
    - tokloom/core/settings.py
    - tokloom/core/wording.py
    - tokloom/files/columnar.py
    - tokloom/files/encodings.py
    - tokloom/files/images.py
    - tokloom/files/places.py
    - tokloom/files/streams.py
    - tokloom/pipeline/encode.py
    - tokloom/store/arrays.py
    - tokloom/store/manifest.py
    - tokloom/store/record.py
    - tokloom/store/store.py
    - tokloom/store/tables.py
    - tokloom/vision/checkpoint.py
    - tokloom/vision/codebook.py
    - tokloom/vision/encoders.py
    - tokloom/vision/encoding.py
    - tokloom/vision/families/chameleon.py
    - tokloom/vision/families/family.py
    - tokloom/vision/families/llava.py
    - tokloom/vision/families/plain.py
    - tokloom/vision/families/qwen.py
    - tokloom/vision/families/smolvlm.py
    - tokloom/vision/families/table.py
    - tokloom/vision/geometry.py
    - tokloom/vision/meta.py
    - tokloom/vision/pixels.py
    - tokloom/vision/reading.py
    - tokloom/vision/sampling.py
    - tokloom/vision/shards.py
    - tokloom/vision/towers.py
    - intermediate/validate/encode.json
    - intermediate/sample/images
    params:
    - seed
    - image_max_len
    - batch_size
    - encode
    outs:
    - intermediate/encode
  vbpe:
    cmd: python -m stages.vbpe
    deps:
    - stages/vbpe.py
    - tokloom/core/settings.py
    - tokloom/core/wording.py
    - tokloom/files/images.py
    - tokloom/pipeline/vbpe.py
    - tokloom/store/arrays.py
    - tokloom/store/manifest.py
    - tokloom/store/record.py
    - tokloom/store/store.py
    - tokloom/store/tables.py
    - tokloom/vbpe/being_file.py
    - tokloom/vbpe/kernels.py
    - tokloom/vbpe/learn.py
    - tokloom/vbpe/meta.py
    - tokloom/vbpe/model.py
    - tokloom/vbpe/shards.py
    - tokloom/vision/encoding.py
    - tokloom/vision/families/chameleon.py
    - tokloom/vision/families/family.py
    - tokloom/vision/families/llava.py
    - tokloom/vision/families/plain.py
    - tokloom/vision/families/qwen.py
    - tokloom/vision/families/smolvlm.py
    - tokloom/vision/families/table.py
    - tokloom/vision/meta.py
    - tokloom/vision/pixels.py
    - tokloom/vision/sampling.py
    - intermediate/validate/vbpe.json
    - intermediate/sample/images
    - intermediate/encode
    params:
    - seed
    - vbpe
    outs:
    - intermediate/vbpe
  pack:
    cmd: python -m stages.pack
    deps:
    - stages/pack.py
    - tokloom/core/settings.py
    - tokloom/core/wording.py
    - tokloom/curation/meta.py
    - tokloom/dataset/examples.py
    - tokloom/dataset/layout.py
    - tokloom/dataset/meta.py
    - tokloom/dataset/planning.py
    - tokloom/dataset/rows.py
    - tokloom/dataset/stores.py
    - tokloom/dataset/vocabulary.py
    - tokloom/files/columnar.py
    - tokloom/files/encodings.py
    - tokloom/files/images.py
    - tokloom/files/places.py
    - tokloom/files/streams.py
    - tokloom/packing/best.py
    - tokloom/packing/histogram.py
    - tokloom/packing/mix.py
    - tokloom/packing/plan.py
    - tokloom/packing/strategies.py
    - tokloom/pipeline/pack.py
    - tokloom/runner/workers.py
    - tokloom/store/arrays.py
    - tokloom/store/ledger.py
    - tokloom/store/manifest.py
    - tokloom/store/record.py
    - tokloom/store/store.py
    - tokloom/store/tables.py
    - tokloom/text/template.py
    - tokloom/text/tokenizer.py
    - tokloom/vbpe/meta.py
    - tokloom/vision/encoding.py
    - tokloom/vision/families/chameleon.py
    - tokloom/vision/families/family.py
    - tokloom/vision/families/llava.py
    - tokloom/vision/families/plain.py
    - tokloom/vision/families/qwen.py
    - tokloom/vision/families/smolvlm.py
    - tokloom/vision/families/table.py
    - tokloom/vision/geometry.py
    - tokloom/vision/meta.py
    - tokloom/vision/pixels.py
    - tokloom/vision/reading.py
    - intermediate/sample
    - intermediate/tokenise
    - intermediate/encode
    - intermediate/vbpe
    params:
    - seed
    - batch_size
    - sample.max_rejected
    - pack
    outs:
    - intermediate/pack
  export:
    cmd: python -m stages.export
    deps:
    - stages/export.py
    - tokloom/core/settings.py
    - tokloom/core/wording.py
    - tokloom/curation/meta.py
    - tokloom/dataset/examples.py
    - tokloom/dataset/layout.py
    - tokloom/dataset/meta.py
    - tokloom/dataset/rows.py
    - tokloom/dataset/stores.py
    - tokloom/dataset/vocabulary.py
    - tokloom/export/documents.py
    - tokloom/export/formats/__init__.py
    - tokloom/export/formats/arrow.py
    - tokloom/export/formats/being_vl.py
    - tokloom/export/formats/llmc.py
    - tokloom/export/formats/megatron.py
    - tokloom/export/formats/nanogpt.py
    - tokloom/export/formats/parquet.py
    - tokloom/export/formats/tensors.py
    - tokloom/export/job.py
    - tokloom/export/meta.py
    - tokloom/export/streams.py
    - tokloom/export/tables.py
    - tokloom/files/columnar.py
    - tokloom/files/encodings.py
    - tokloom/files/images.py
    - tokloom/files/places.py
    - tokloom/files/streams.py
    - tokloom/packing/best.py
    - tokloom/packing/histogram.py
    - tokloom/packing/mix.py
    - tokloom/packing/plan.py
    - tokloom/packing/strategies.py
    - tokloom/pipeline/export.py
    - tokloom/runner/workers.py
    - tokloom/store/arrays.py
    - tokloom/store/checks.py
    - tokloom/store/kept.py
    - tokloom/store/ledger.py
    - tokloom/store/manifest.py
    - tokloom/store/record.py
    - tokloom/store/store.py
    - tokloom/store/tables.py
    - tokloom/text/template.py
    - tokloom/text/tokenizer.py
    - tokloom/vbpe/meta.py
    - tokloom/vision/encoding.py
    - tokloom/vision/families/chameleon.py
    - tokloom/vision/families/family.py
    - tokloom/vision/families/llava.py
    - tokloom/vision/families/plain.py
    - tokloom/vision/families/qwen.py
    - tokloom/vision/families/smolvlm.py
    - tokloom/vision/families/table.py
    - tokloom/vision/geometry.py
    - tokloom/vision/meta.py
    - tokloom/vision/pixels.py
    - tokloom/vision/reading.py
    - intermediate/sample
    - intermediate/tokenise
    - intermediate/encode
    - intermediate/vbpe
    - intermediate/pack
    params:
    - sample_size
    - seed
    - text_max_len
    - image_max_len
    - batch_size
    - sample
    - tokenise
    - encode
    - save_tensors
    - export
    outs:
    - intermediate/export
  report:
    cmd: python -m stages.report
    deps:
    - stages/report.py
    - tokloom/__init__.py
    - tokloom/core/settings.py
    - tokloom/core/wording.py
    - tokloom/curation/meta.py
    - tokloom/dataset/examples.py
    - tokloom/dataset/layout.py
    - tokloom/dataset/meta.py
    - tokloom/dataset/rows.py
    - tokloom/dataset/stores.py
    - tokloom/dataset/vocabulary.py
    - tokloom/files/columnar.py
    - tokloom/files/encodings.py
    - tokloom/files/images.py
    - tokloom/files/places.py
    - tokloom/files/streams.py
    - tokloom/packing/best.py
    - tokloom/packing/histogram.py
    - tokloom/packing/plan.py
    - tokloom/packing/strategies.py
    - tokloom/pipeline/report.py
    - tokloom/report/account.py
    - tokloom/report/charts.py
    - tokloom/report/gallery.py
    - tokloom/report/padding.py
    - tokloom/report/page.css
    - tokloom/report/page.html
    - tokloom/report/page.py
    - tokloom/report/plots.py
    - tokloom/report/statistics.py
    - tokloom/report/tokens.py
    - tokloom/runner/workers.py
    - tokloom/store/arrays.py
    - tokloom/store/ledger.py
    - tokloom/store/manifest.py
    - tokloom/store/record.py
    - tokloom/store/store.py
    - tokloom/store/tables.py
    - tokloom/text/template.py
    - tokloom/text/tokenizer.py
    - tokloom/vbpe/being_file.py
    - tokloom/vbpe/kernels.py
    - tokloom/vbpe/learn.py
    - tokloom/vbpe/meta.py
    - tokloom/vbpe/model.py
    - tokloom/vision/encoding.py
    - tokloom/vision/families/chameleon.py
    - tokloom/vision/families/family.py
    - tokloom/vision/families/llava.py
    - tokloom/vision/families/plain.py
    - tokloom/vision/families/qwen.py
    - tokloom/vision/families/smolvlm.py
    - tokloom/vision/families/table.py
    - tokloom/vision/geometry.py
    - tokloom/vision/meta.py
    - tokloom/vision/pixels.py
    - tokloom/vision/reading.py
    - intermediate/sample
    - intermediate/tokenise
    - intermediate/encode
    - intermediate/vbpe
    - intermediate/pack
    params:
    - source
    - sample_size
    - seed
    - text_max_len
    - image_max_len
    - batch_size
    - save_tensors
    - sample
    - tokenise
    - encode
    - vbpe
    - pack
    - export
    outs:
    - intermediate/report.html
    - intermediate/plots/padding
    - intermediate/plots/lengths.csv:
        cache: false
    - intermediate/plots/fill.csv:
        cache: false
    - intermediate/plots/merges.csv:
        cache: false
    metrics:
    - intermediate/metrics.json:
        cache: false
plots:
- intermediate/plots/lengths.csv:
    x: tokens
    y: examples
    title: Lengths of examples
- intermediate/plots/fill.csv:
    x: percent_full
    y: rows
    title: How full the rows are
- intermediate/plots/merges.csv:
    x: merges
    y: tokens_per_image
    title: Visual BPE compression
- intermediate/plots/padding
