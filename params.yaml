model: null                  # a hub name or folder; wins over tokenise.tokenizer and encode.model
data: data/demo              # the folder that DVC tracks; every input is in it
# a file, folder or glob in it, hf://datasets/OWNER/NAME, or auto; or a list
source: captions.jsonl
sample_size: 50              # records, or all
seed: 42                     # for every random choice but the splits
text_max_len: 128            # truncate each record's text to so many tokens; null keeps all
image_max_len: 256           # positions for each image, resized to fit; null is the model's size
batch_size: 2                # rows in an encoder's or decoder's batch
save_tensors: true           # also write ids and images as dense .npy files
objective: next_token        # what the data trains: auto | next_token | preference | prompt | contrastive | seq2seq | classify

sample:
  val_share: 0.0             # both 0: the source's own splits, else all train
  test_share: 0.0
  dedup: false               # false, true for exact duplicates, or near
  max_rejected: 0.05         # share of damaged records that stops a run
  own_splits: keep           # with a share set, the source's val and test: keep | replace
  unsupported: stop          # for a sound record that cannot be read: drop | stop
  split_seed: 42             # the only seed that splits depend on
  allow_leaks: false         # keep training records that repeat held-out ones
  max_leaked: 0.1            # share of train that may be left out for that

tokenise:
  tokenizer: HuggingFaceTB/SmolVLM-256M-Instruct # a hub name, NAME@REVISION, or a folder in models/
  prefix: ""                 # put before each caption or document; empty is the model's
  eos_token: null            # null is the tokenizer's own
  chat_template: null        # a file in models/; null is the model's own
  train_on: assistant        # the loss mask: all | assistant | last
  trust_remote_code: false   # run a tokenizer's code, or your module:function
  # such as enable_thinking=false
  template_kwargs: []
  # added if missing, and matched in your text
  special_tokens: []
  passage_prefix: null       # before positives and negatives; null is the model's
  allow_dropped: false       # go on if the chat template drops some of the text

encode:
  encoder: patches           # patches | pixels | features | codes
  model: null                # a hub name, NAME@REVISION, or a folder in models/
  device: auto               # auto | cpu | cuda | mps
  dtype: float32             # for a frozen model: bfloat16 | float16 | float32
  lazy: false                # store only sizes, and read each image while loading
  codebook: null             # a saved one in models/; null fits one
  codebook_size: 8192

vbpe:
  num_merges: 0
  method: spatial            # being | spatial
  merges: null               # saved ones in models/; null learns them

pack:
  strategy: auto             # auto avoids leaks: auto | balanced | best | binpack | concat | fixed | greedy | pad
  max_len: auto              # tokens in a row, or auto
  max_images: null           # images and clips in a row
  overflow: stop             # for an example longer than a row: drop | split | stop
  append_eos: true           # add EOS after each whole document or caption
  # each source's share of the training tokens
  mix: []
  image_start: null          # markers around codes; null finds or appends them
  image_end: null
  separator: null
  vocab_pad: null            # the first code's id; null follows the tokenizer
  vocab_end: null            # the first merge's id; null follows the codes
  image_prompt: "Describe the image." # the user's words after a caption's image
  # passes over each source, in place of mix
  repeat: []
  max_tokens: null           # a budget for the training split

export:
  # parquet | arrow | bin | llmc | megatron | being_vl | jsonl
  formats: []
  compression: none          # for parquet (arrow has only zstd): gzip | none | snappy | zstd
  chunk_size: 10000          # rows in a parquet or arrow file
  mode: sft                  # being_vl: the first exchange, or all: pt | sft
  name: dataset              # being_vl: the NAME of NAME_base.jsonl
  max_dense_gb: 4.0          # save_tensors refuses larger arrays
  shuffle: false             # the documents of bin, llmc and megatron, by seed
  part_tokens: null          # start a new file after about this many tokens

runtime:                     # these never change a result
  workers: auto
  max_memory_gb: 4.0
  scheduler: null            # a Dask scheduler's address, or local
  work_dir: null             # the work cache, a folder or a URL; null is .work
  work_max_gb: 50.0

filter:
  min_chars: null            # characters in a record's text
  max_chars: null
  min_image_side: null       # pixels on an image's shorter side
  max_image_aspect: null     # its longer side over its shorter
  # ISO 639-1 codes, such as en
  languages: []
  # conditions on columns, such as "score >= 0.3"
  where: []
  # steps.NAME:function(a=1), or datatrove:GopherQualityFilter
  steps: []
  # benchmark files in the data folder
  decontaminate: []
  # earlier results, files of seen records, or lists of origins
  exclude: []
  repeated_lines: null       # remove a line that so many documents have
  min_seconds: null          # of each video and each audio clip
  max_seconds: null

video:
  fps: null                  # null is the model's own, or else 2
  max_frames: null           # spread over a longer video; null is the model's own
  max_pixels: null           # shrink larger frames, if the model's size can vary
  sound: false               # give the model each video's sound too
  prompt: "Describe the video." # the user's words after a caption's video

audio:
  max_seconds: null          # cut longer clips; null stops at one above the model's limit
  language: null             # for Whisper; null is each record's own
  task: transcribe           # for Whisper: transcribe | translate
  prompt: null               # the user's words after a transcript's audio
  codebooks: null            # of a codec; null is all
