"""HICO-DET's verb and object names, for PPDM's files, which contain only their ids."""

VERBS = (  # ids start at 1
    "adjust,assemble,block,blow,board,break,brush with,buy,carry,catch,chase,check,clean,control,cook,cut,"  # noqa: SIM905
    "cut with,direct,drag,dribble,drink with,drive,dry,eat,eat at,exit,feed,fill,flip,flush,fly,greet,grind,"
    "groom,herd,hit,hold,hop on,hose,hug,hunt,inspect,install,jump,kick,kiss,lasso,launch,lick,lie on,lift,"
    "light,load,lose,make,milk,move,no interaction,open,operate,pack,paint,park,pay,peel,pet,pick,pick up,"
    "point,pour,pull,push,race,read,release,repair,ride,row,run,sail,scratch,serve,set,shear,sign,sip,sit at,"
    "sit on,slide,smell,spin,squeeze,stab,stand on,stand under,stick,stir,stop at,straddle,swing,tag,talk on,"
    "teach,text on,throw,tie,toast,train,turn,type on,walk,wash,watch,wave,wear,wield,zip".split(",")
)
COCO_CLASSES = (  # ids start at 1; a blank is an id that COCO does not use
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,,stop sign,"  # noqa: SIM905
    "parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,,backpack,umbrella,,,"
    "handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,"
    "surfboard,tennis racket,bottle,,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,"
    "broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,potted plant,bed,,dining table,,,toilet,,tv,laptop,"
    "mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,,book,clock,vase,scissors,"
    "teddy bear,hair drier,toothbrush".split(",")
)
