"""The model types of transformers 5.27.1. `python -m tools.model_types` writes this file."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Those with a masked language model, and those like CLIP.
ENCODERS = _names("""
    albert align altclip bart bert big_bird blip blip-2 camembert chinese_clip clip clipseg convbert
    data2vec-text deberta deberta-v2 distilbert electra ernie esm esmc eurobert flaubert fnet funnel gte ibert
    jina_embeddings_v3 layoutlm longformer luke mbart megatron-bert metaclip_2 mobilebert modernbert
    modernvbert mpnet mra mvp neomme nomic_bert nystromformer perceiver reformer rembert roberta
    roberta-prelayernorm roc_bert roformer siglip siglip2 squeezebert tapas tipsv2 ultrabert ultravbert
    videoprism xlm xlm-roberta xlm-roberta-xl xmod yoso
""")

# `check_packing` passes, under eager attention, SDPA and FlashAttention's interface.
PACKABLE = _names("""
    afmoe apertus apertus1p5_text arcee aria aria_text axk1 aya_vision beam bert bert-generation biogpt bitnet
    codegen cohere cohere2 cohere2_moe cohere2_vision cosmos3_omni ctrl cwm deepseek_v2 deepseek_v3
    deepseek_vl deepseek_vl_hybrid diffllama doge dory electra ergo ernie ernie4_5 ernie4_5_moe exaone exaone4
    exaone4_5 exaone_moe flex_olmo flint fuyu gemma gemma2 gemma3 gemma3_text gemma3n_text gemma4 gemma4_text
    gemma4_unified_text git glm glm4 glm4_moe glm4_moe_lite got_ocr2 gpt-sw3 gpt2 gpt_bigcode gpt_neox
    gpt_neox_japanese gpt_oss gptj granite granite_docling granite_swa granitemoe granitemoe_swa
    granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax hyperclovax_vision_v2 idefics2
    idefics3 internlm3 internvl iquestcoder jais2 janus jetmoe kimi_k25 kolibri1 laguna lighton_ocr llama
    llama4 llama4_text llava llava_next llava_next_video llava_onevision llava_onevision1_5 longcat_flash
    mellum mimo_v2_flash minicpm3 minicpm5_moe minimax_m2 minimax_m3_vl minimax_m3_vl_text ministral
    ministral3 mistral mistral3 mistral4 mixtral mllama modernbert-decoder molmo2 molmo3 moshi
    moss_transcribe_diarize muse_glimmer muse_spark nanochat olmo olmo2 olmo3 olmoe opt ovis2 ovis2_5
    param2moe persimmon phi phi3 phi4_multimodal phimoe pp_chart2table qianfan_ocr qwen2 qwen2_5_vl qwen2_moe
    qwen2_vl qwen3 qwen3_moe qwen3_vl qwen3_vl_moe roc_bert sarvam_mla sarvam_moe seed_oss shieldgemma2
    smollm3 smolvlm solar_open starcoder2 unlimited_ocr vaultgemma video_llama_3 video_llava vipllava whisper
    xglm youtu
""")

# It fails under at least one of them, or the model has layers that carry state along a row.
LEAKING = _names("""
    bailing_hybrid bamba bart big_bird bigbird_pegasus blenderbot blenderbot-small bloom camembert
    cosmos3_edge cpmant data2vec-text deepseek_v4 evolla falcon falcon_h1 falcon_mamba gemma4_unified glm46v
    glm4v glm4v_moe glm5_next glm_ocr glmga gpt_neo granitemoehybrid hunyuan_vl inkling2 inkling2_loop
    inkling2_loop_text inkling2_text inkling_mm_model inkling_text jamba kimi_linear kolibri1_1 kosmos-2.5
    lara_mini lfm2 lfm2_moe lfm2_vl lfm3 lfm3_vl mamba mamba2 marian mbart megatron-bert minicpm_ocr
    minicpmv4_6 minicpmv4_7 minimax mpt mvp nemotron nemotron_h nemotron_h_omni olmo_hybrid openai-gpt
    paddleocr_vl paligemma pegasus plbart prophetnet qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text
    qwen3_next qwen4 qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text qwen4_text recurrent_gemma rembert
    roberta roberta-prelayernorm roformer rwkv stablelm trocr xlm xlm-roberta xlm-roberta-xl xlnet xlstm zamba
    zamba2 zaya
""")

# It could not be run.
UNTESTED = _names("""
    apertus1p5 axk2 blip blip-2 blt chameleon cohere_compass cohere_compass_text dbrx deepseek_ocr2
    deepseek_v32 diffusion_gemma dots1 dots3_note dots3_note_text emu3 ernie4_5_vl_moe fast_vlm florence2
    gemma3n gemma4_assistant gemma4_unified_assistant glm_moe_dsa granite4_vision hrm_text hy_v4 hy_v4_vl
    idefics instructblip instructblipvideo kosmos-2 mistral_large4 musicgen musicgen_melody perception_lm pi0
    pi05 pix2struct pp_formulanet qwen2_5_omni_thinker qwen3_omni_moe_thinker reformer step3p7 t5gemma2 udop
    vision-encoder-decoder xmod
""")
