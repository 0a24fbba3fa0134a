class ModelBuilderConstants:
    LAYOUT_TRANSFORMER_KEY = "layout_transformer"
