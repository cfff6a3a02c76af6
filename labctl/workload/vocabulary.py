"""The words of synthetic prompts.

Each is one token, with or without a space before it, in the vocabularies of SmolLM2, GPT-2, T5,
BERT and XLM-R; such common words are single tokens in nearly every other vocabulary too. A prompt
of n words therefore has n tokens, and can be built without a tokenizer.
"""

WORDS = tuple(
    """
    the and that for you with was are not from have this can his has but all will they out who their more
    one said your which about were had would off other been like any them her there year some when than
    over also part time what new get just into people its work she our him only how after play could first
    two back under may most did add again know need want see even these use because now make then every
    look where years should right through way very being does down many call before well much those such
    end long think own set show say good start made last count point used same while game report still
    here world though take going hand between high help found person great sign run follow find team system
    lead around car law read real support really fact day both three each during too public power few state
    head another since life pass turn second month without put never level art things might effect allow
    feel result lot fun using big ask best number must open post come week far place form stand next let
    little mark bus hard test rest full care case less list top home left better data build main got keep
    class small plan pay process program name four return called move group always old near free design
    change book away country order thing why school days health friend tell talk until later view word cost
    enough give large win clear kind mean past story season within line project control air money family
    making bit sit light water times grow company example ever major often human job record news hour
    product deal side reason hold city once night done working body author seen course event short press
    thought given went games love account young along yet among low likely known early sent today market
    strong problem social five present try land local close face value area key mind future cut video above
    amount special looking almost study media food single half quick issue else true type history live room
    sound object rather service nothing party house front series below learn version check field common
    action due six step stop hours create red break space general period include pick matter ground white
    watch wind outside foot third item file text review code page method final total age rate walk site
    size easy sense energy soon office track heart ball film music share stay card
    """.split()  # noqa: SIM905
)
