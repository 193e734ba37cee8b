stages:
  demo:
    cmd: python -m stages.demo
    deps:
    - stages/demo.py
    - tokloom/__init__.py
    - tokloom/core
    - tokloom/demo_texts
    - tokloom/files
    - tokloom/pipeline/demo.py
    - tokloom/store
    outs:
    - data/demo
  validate:
    cmd: python -m stages.validate
    deps:
    - stages/validate.py
    - tokloom/__init__.py
    - tokloom/core
    - tokloom/files
    - tokloom/pipeline/run.py
    - tokloom/pipeline/tokenise.py
    - tokloom/pipeline/validate.py
    - tokloom/pipeline/vbpe.py
    - tokloom/runner
    - tokloom/store
    - tokloom/text
    - tokloom/vbpe
    - tokloom/vision
    - models
    params:
    - params.yaml: null
    outs:
    - intermediate/validate
  sample:
    cmd: python -m stages.sample
    deps:
    - stages/sample.py
    - tokloom/__init__.py
    - tokloom/core
    - tokloom/curation
    - tokloom/files
    - tokloom/pipeline/run.py
    - tokloom/pipeline/sample.py
    - tokloom/runner
    - tokloom/sources
    - tokloom/store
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
    - tokloom/__init__.py
    - tokloom/core
    - tokloom/files
    - tokloom/pipeline/run.py
    - tokloom/pipeline/tokenise.py
    - tokloom/runner
    - tokloom/store
    - tokloom/text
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
    - tokloom/__init__.py
    - tokloom/core
    - tokloom/files
    - tokloom/pipeline/encode.py
    - tokloom/pipeline/run.py
    - tokloom/runner
    - tokloom/store
    - tokloom/vision
    - intermediate/validate/encode.json
    - intermediate/sample/images
    params:
    - image_max_len
    - batch_size
    - seed
    - encode
    outs:
    - intermediate/encode
  vbpe:
    cmd: python -m stages.vbpe
    deps:
    - stages/vbpe.py
    - tokloom/__init__.py
    - tokloom/core
    - tokloom/files
    - tokloom/pipeline/run.py
    - tokloom/pipeline/vbpe.py
    - tokloom/runner
    - tokloom/store
    - tokloom/vbpe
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
    - tokloom/__init__.py
    - tokloom/core
    - tokloom/dataset
    - tokloom/files
    - tokloom/packing
    - tokloom/pipeline/pack.py
    - tokloom/pipeline/run.py
    - tokloom/runner
    - tokloom/store
    - tokloom/text
    - tokloom/vision
    - intermediate/sample
    - intermediate/tokenise
    - intermediate/encode
    - intermediate/vbpe
    params:
    - batch_size
    - seed
    - sample.max_rejected
    - pack
    outs:
    - intermediate/pack
  export:
    cmd: python -m stages.export
    deps:
    - stages/export.py
    - tokloom/__init__.py
    - tokloom/core
    - tokloom/dataset
    - tokloom/export
    - tokloom/files
    - tokloom/packing
    - tokloom/pipeline/export.py
    - tokloom/pipeline/run.py
    - tokloom/runner
    - tokloom/store
    - tokloom/text
    - tokloom/vision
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
    - tokloom/core
    - tokloom/dataset
    - tokloom/files
    - tokloom/packing
    - tokloom/pipeline/report.py
    - tokloom/pipeline/run.py
    - tokloom/report
    - tokloom/runner
    - tokloom/store
    - tokloom/text
    - tokloom/vbpe
    - tokloom/vision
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
    - sample
    - tokenise
    - encode
    - save_tensors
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
