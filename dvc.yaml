stages:
  validate:
    cmd: python -m stages.validate
    deps:
    - stages/validate.py
    - tokloom
    - models
    - steps
    params:
    - params.yaml: null
    outs:
    - intermediate/validate
  demo:
    cmd: python -m stages.demo
    deps:
    - stages/demo.py
    - intermediate/validate/demo.json
    outs:
    - data/demo
  sample:
    cmd: python -m stages.sample
    deps:
    - stages/sample.py
    - intermediate/validate/sample.json
    - ${data}
    - steps
    - stages/used
    params:
    - source
    - sample_size
    - seed
    - sample
    - objective
    - filter
    - video.sound
    outs:
    - intermediate/sample
  tokenise:
    cmd: python -m stages.tokenise
    deps:
    - stages/tokenise.py
    - intermediate/validate/tokenise.json
    - intermediate/sample/records
    params:
    - text_max_len
    - tokenise
    - pack.image_prompt
    - model
    - video.prompt
    - audio.language
    - audio.task
    - audio.prompt
    outs:
    - intermediate/tokenise
  encode:
    cmd: python -m stages.encode
    deps:
    - stages/encode.py
    - intermediate/validate/encode.json
    - intermediate/sample/images
    params:
    - seed
    - image_max_len
    - batch_size
    - encode
    - model
    - video.fps
    - video.max_frames
    - video.max_pixels
    - audio.max_seconds
    - audio.codebooks
    outs:
    - intermediate/encode
  vbpe:
    cmd: python -m stages.vbpe
    deps:
    - stages/vbpe.py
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
    - intermediate/validate/pack.json
    - intermediate/sample
    - intermediate/tokenise
    - intermediate/encode
    - intermediate/vbpe
    params:
    - source
    - seed
    - batch_size
    - sample.max_rejected
    - sample.unsupported
    - pack
    outs:
    - intermediate/pack
  export:
    cmd: python -m stages.export
    deps:
    - stages/export.py
    - intermediate/validate/export.json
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
    - model
    - objective
    - filter
    - save_tensors
    - export
    outs:
    - intermediate/export
  report:
    cmd: python -m stages.report
    deps:
    - stages/report.py
    - intermediate/validate/report.json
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
    - model
    - objective
    - filter
    - video.fps
    - video.max_frames
    - video.max_pixels
    - video.sound
    - video.prompt
    - audio.max_seconds
    - audio.language
    - audio.task
    - audio.prompt
    - audio.codebooks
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
    x_label: length in tokens
    y_label: examples
- intermediate/plots/fill.csv:
    x: percent_full
    y: rows
    title: How full the rows are
    x_label: '% of the row that is filled'
    y_label: rows
- intermediate/plots/merges.csv:
    x: merges
    y: tokens_per_image
    title: Visual BPE compression
    x_label: merges
    y_label: tokens in an image
- intermediate/plots/padding
