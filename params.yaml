data: data/demo              # the folder DVC tracks; every input lies under it
source: captions.jsonl       # a file, folder or glob in it, or auto; or a list of them
sample_size: 50              # records, or all
seed: 42                     # decides the sample, the splits and a fitted codebook
text_max_len: 128            # text tokens kept for each record, from its start; null keeps all
image_max_len: 256           # positions for each image, resized to fit; null is the model's own size
batch_size: 2                # rows in a batch, for a frozen encoder and for the decoder
save_tensors: true           # also write text_input_ids.npy and img_tokens.npy, dense

sample:
  val_share: 0.0             # both 0: the source's own splits, else all train
  test_share: 0.0
  dedup: false               # keep only the first of exact duplicates
  max_rejected: 0.05         # share of bad records above which the run fails
  own_splits: replace        # with a share set, the source's val and test: replace | keep

tokenise:
  tokenizer: HuggingFaceTB/SmolVLM-256M-Instruct # a hub name, NAME@REVISION, or a folder in models/
  prefix: ""                 # put before each caption or document
  eos_token: null            # null is the tokenizer's own
  chat_template: null        # a file in models/; null is the model's own
  train_on: assistant        # assistant | last | all
  trust_remote_code: false   # let a tokenizer, or your module:function, run its code

encode:
  encoder: patches           # patches | pixels | features | codes
  model: null                # a hub name, NAME@REVISION, or a folder in models/
  device: auto               # auto | cpu | cuda | mps
  dtype: float32             # float32 | float16 | bfloat16, for a frozen model
  lazy: false                # store only sizes, and read each image while loading
  codebook: null             # a saved one in models/; null fits one
  codebook_size: 8192

vbpe:
  num_merges: 0
  method: spatial            # spatial | being
  merges: null               # saved ones in models/; null learns them

pack:
  strategy: best             # pad | fixed | greedy | binpack | balanced | best | concat
  max_len: 2048              # tokens in a row
  max_images: null           # images in a row
  overflow: drop             # an example longer than a row: drop | split
  append_eos: true           # after a whole document or caption
  mix: []                    # each source's share of the training tokens
  image_start: null          # markers round codes; null finds or appends them
  image_end: null
  separator: null
  vocab_pad: null            # the first code's id; null follows the tokenizer
  vocab_end: null            # the first merge's id; null follows the codes

export:
  formats: []                # parquet | arrow | bin | llmc | megatron | being_vl
  compression: none          # none | gzip | snappy | zstd, for parquet; arrow has zstd
  chunk_size: 10000          # rows in a parquet or arrow file
  mode: sft                  # being_vl: pt (the first exchange) | sft (all)
  name: dataset              # being_vl: the NAME of NAME_base.jsonl
  max_dense_gb: 4.0          # save_tensors refuses larger arrays

runtime:                     # these never change a byte, so no working stage lists them
  workers: auto
  max_memory_gb: 4.0
  scheduler: null            # a Dask scheduler's address, or local
  work_dir: null             # the work cache, a folder or a URL; null is .work
  work_max_gb: 50.0
