"""The refusals that are expected, so that a family which matches today cannot join them."""

# Attention code of their own, in either release.
ENTIRELY = """
autoformer bark big_bird big_bird+decoder blip bloom bros canine clvp codegen convbert cpmant cvt
dab-detr data2vec-vision deberta deberta-v2 deepseek_ocr2 deepseek_vl_hybrid dinat donut-swin falcon
fastspeech2_conformer fastspeech2_conformer_with_hifigan flaubert flava fsmt funnel git glpn
got_ocr2 gpt_neo gpt_neox_japanese gptj granite_speech granite_speech_plus grounding-dino groupvit
hiera ibert imagegpt layoutlmv3 led levit lilt longformer luke lxmert mask2former maskformer-swin
megatron-bert megatron-bert+decoder mgp-str mm-grounding-dino mobilevit mobilevitv2 mpnet mpt mra
mvp mvp+decoder nystromformer omdet-turbo oneformer openai-gpt perceiver pp_chart2table prophetnet
prophetnet+decoder pvt pvt_v2 reformer reformer+decoder rembert rembert+decoder roformer
roformer+decoder rwkv sam sam_hq sam_hq_vision_model sam_vision_model seggpt sew-d speecht5
squeezebert swiftformer swin2sr swinv2 table-transformer tapas timesformer trocr tvp unlimited_ocr
vilt visual_bert vitdet vits wavlm wavtokenizer wavtokenizer_encoder xglm xlm xlm+decoder xlnet yoso
"""
PACKING = """
bamba bart bart+decoder bigbird_pegasus bigbird_pegasus+decoder blenderbot blenderbot+decoder
blenderbot-small blenderbot-small+decoder bridgetower deepseek_v4 encoder-decoder falcon_h1
falcon_mamba fnet granitemoehybrid inkling2 inkling2_loop inkling2_loop_text inkling2_text
inkling_text jamba layoutlm lfm2 lfm2_moe lfm3 lfm3_vl longt5 m2m_100 mamba
mamba2 marian marian+decoder markuplm mbart mbart+decoder minimax mobilebert moshi mt5 musicgen
musicgen_melody nemo_speechlm nemotron_h nemotron_h_omni neomme nllb-moe pegasus
pegasus+decoder pegasus_x plbart plbart+decoder pop2piano pp_formulanet recurrent_gemma
sam3_lite_text_text_model seamless_m4t seamless_m4t_v2 switch_transformers t5 t5gemma t5gemma2 umt5
zamba zamba2 zaya
"""
# Hybrids whose other layers have an indexer.
PACKING += "glm5_next glm5_next_text qwen4 qwen4_moe qwen4_moe_text qwen4_text"


def is_expected(family, scenario):
    families = ENTIRELY
    if scenario.startswith("packing"):
        families += PACKING
    return family in families.split()
